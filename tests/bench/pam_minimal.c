/* The benchmark's baseline: the minimum work of any such module. Each hook looks up the user and
 * logs a line, and the session hook makes one cgroup move. It refuses the user "nojob". */
#include <fcntl.h>
#include <pwd.h>
#include <security/pam_ext.h>
#include <security/pam_modules.h>
#include <string.h>
#include <syslog.h>
#include <unistd.h>

static int check_user(pam_handle_t *pam) {
    const char *name = "";
    pam_get_user(pam, &name, NULL);
    int is_admitted = getpwnam(name) && strcmp(name, "nojob") != 0;
    pam_syslog(pam, LOG_INFO, "user=%s admitted=%d", name, is_admitted);
    return is_admitted ? PAM_SUCCESS : PAM_PERM_DENIED;
}

int pam_sm_acct_mgmt(pam_handle_t *pam, int flags, int argc, const char **argv) {
    return check_user(pam);
}

int pam_sm_open_session(pam_handle_t *pam, int flags, int argc, const char **argv) {
    int procs_fd = open("/sys/fs/cgroup/bench/cgroup.procs", O_WRONLY | O_CLOEXEC);
    int has_moved = write(procs_fd, "0", 1) == 1;
    close(procs_fd);
    return has_moved ? check_user(pam) : PAM_SESSION_ERR;
}

int pam_sm_close_session(pam_handle_t *pam, int flags, int argc, const char **argv) {
    return PAM_SUCCESS;
}

//! Removal of a user's files from `reap_folders` after their last job.

use crate::context::TestContext;
use crate::{Scenario, scenarios};

pub const ALL: &[Scenario] = scenarios![
    reaper_removes_only_the_users_files,
    reaper_survives_symlink_races_and_stops_for_a_new_job
];

fn reaper_removes_only_the_users_files(context: &TestContext) {
    let TestContext { user, uid, .. } = context;
    let other = context.scheduler.start_job(context, &context.add_user(), &Default::default());
    context.run_with_undo(
        "mkdir -p /srv/reap; mount -t tmpfs -o nr_inodes=0 none /srv/reap",
        "umount -R /srv/reap",
    );
    let create_tree = r#"cd /srv/reap; mkdir -p many mixed mounted locked/in ~/kept
        touch ~/kept/file mixed/own locked/in/file; ln mixed/own second-name; chmod 0 locked/in locked
        ln -s ~/kept link
        perl -e 'open F, ">many/$_" for 1..100_000; for (1..5000) { mkdir "deep"; chdir "deep" }'"#;
    context.try_as_user(user, create_tree).assert_success();
    context.run_as_root(&format!(
        "cd /srv/reap; touch mixed/roots; mkdir -m 1777 shared; install -o {user} /dev/null shared/own
         mount --bind ~{user}/kept mounted"
    ));
    let run_job_and_wait_for_log = |config: &str, pattern: &str| {
        context.write_config(config);
        let job = context.start_job();
        context.wait_until(&format!("ls /run/nrao-job/users/{uid}.held"));
        context.cancel_job(&job);
        context.run_as_root("sleep 5");
        context.assert_login_in_job(&other);
        context.wait_until(&format!("test ! -e /run/nrao-job/users/{uid}.held"));
        context.wait_for_action("reap", &format!("job=[^ ]+ reason=no-jobs {pattern}"));
    };

    let config_line = "reap_folders = ['/srv/reap']";
    run_job_and_wait_for_log(
        &format!("{config_line}\nreap_dry_run = true"),
        "would remove 105[0-9]{3} files",
    );
    context.run_as_root("cd /srv/reap; ls many/1 many/100000 deep/deep; test -L link");
    run_job_and_wait_for_log(config_line, "removed 105[0-9]{3} files");
    let remaining = context.run_as_root("cd /srv/reap; find . -mindepth 1 | sort | paste -sd' '");
    assert_eq!(remaining, "./mixed ./mixed/roots ./mounted ./mounted/file ./shared");
}

fn reaper_survives_symlink_races_and_stops_for_a_new_job(context: &TestContext) {
    let TestContext { user, uid, .. } = context;
    context.run_with_undo(
        "install -d -m 1777 /srv/reap",
        &format!("pkill -u {user}; rm -r /srv/reap"),
    );
    context.write_config("reap_folders = ['/srv/reap']");
    let create_tree = r#"mkdir ~/kept; touch ~/kept/{1..99}; cd /srv/reap; mkdir swapped many
        perl -e 'open F, ">many/$_" for 1..200_000'
        perl -e 'while (1) { rename "swapped", "aside"; symlink "$ENV{HOME}/kept", "swapped";
            select undef, undef, undef, 0.002; unlink "swapped"; mkdir "aside";
            rename "aside", "swapped" }' &>/dev/null &"#;
    context.try_as_user(user, create_tree).assert_success();
    let job = context.start_job();
    context.wait_until(&format!("ls /run/nrao-job/users/{uid}.held; touch /run/before-reaping"));
    context.cancel_job(&job);
    context.wait_until("test /srv/reap/many -nt /run/before-reaping");
    context.assert_login_in_job(&context.start_job());
    context.wait_for_action("reap", "job=[^ ]+ reason=no-jobs .*a new job has started");
    let count = "ls -U /srv/reap/many | wc -l";
    context
        .run_as_root(&format!("left=$({count}); sleep 2; [ $left -gt 0 -a $left = $({count}) ]"));
    assert_eq!(context.run_as_root(&format!("ls ~{user}/kept | wc -l")), "99");
}

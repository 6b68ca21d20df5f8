//! A PAM application, whose stacks contain only the module.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr;

use pam::constants::PAM_SILENT;

use crate::sandbox::{MODULE_PATH, Sandbox};

// From security/_pam_types.h.
pub const PAM_SUCCESS: c_int = 0;
pub const PAM_PERM_DENIED: c_int = 6;
pub const PAM_SESSION_ERR: c_int = 14;
const PAM_CONV_ERR: c_int = 19;
pub const PAM_IGNORE: c_int = 25;
pub const PAM_TTY: c_int = 3;
pub const PAM_RHOST: c_int = 4;

const SERVICE_DIRECTORY: &CStr = c"/etc/pam.d";

#[repr(C)]
struct Message {
    style: c_int,
    text: *const c_char,
}

#[repr(C)]
struct Conversation {
    function: unsafe extern "C" fn(c_int, *const &Message, *mut *mut c_void, *mut c_void) -> c_int,
    data: *mut c_void,
}

#[link(name = "pam")]
unsafe extern "C" {
    fn pam_start_confdir(
        service: *const c_char,
        user: *const c_char,
        conversation: *const Conversation,
        directory: *const c_char,
        handle: *mut *mut c_void,
    ) -> c_int;
    fn pam_end(handle: *mut c_void, status: c_int) -> c_int;
    fn pam_acct_mgmt(handle: *mut c_void, flags: c_int) -> c_int;
    fn pam_open_session(handle: *mut c_void, flags: c_int) -> c_int;
    fn pam_close_session(handle: *mut c_void, flags: c_int) -> c_int;
    fn pam_set_item(handle: *mut c_void, item: c_int, value: *const c_char) -> c_int;
    fn pam_get_item(handle: *mut c_void, item: c_int, value: *mut *const c_char) -> c_int;
    fn pam_getenv(handle: *mut c_void, name: *const c_char) -> *const c_char;
    fn pam_putenv(handle: *mut c_void, assignment: *const c_char) -> c_int;
}

thread_local! {
    static MESSAGES: RefCell<Vec<(c_int, String)>> = const { RefCell::new(Vec::new()) };
}

/// Records the message and then fails, which must not change the module's result.
unsafe extern "C" fn record_message(
    _count: c_int,
    messages: *const &Message,
    _responses: *mut *mut c_void,
    _data: *mut c_void,
) -> c_int {
    // SAFETY: a conversation has at least one message, whose text is a C string.
    let (style, text) = unsafe { ((*messages).style, copy_string((*messages).text)) };
    MESSAGES.with_borrow_mut(|recorded| recorded.push((style, text.unwrap_or_default())));
    PAM_CONV_ERR
}

/// # Safety
/// `pointer` is null or points to a C string.
unsafe fn copy_string(pointer: *const c_char) -> Option<String> {
    // SAFETY: the caller guarantees it for a pointer that is not null.
    (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into_owned())
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Hook {
    Account,
    OpenSession,
    CloseSession,
}

#[derive(Debug)]
pub struct HookResult {
    pub code: c_int,
    /// The priority and text of each syslog line.
    pub log: Vec<(c_int, String)>,
    /// The style and text of each message to the user.
    pub messages: Vec<(c_int, String)>,
}

impl HookResult {
    /// Asserts the code, and that the last log line contains `log_text`.
    #[track_caller]
    pub fn assert_logged(&self, code: c_int, log_text: &str) {
        assert_eq!(self.code, code, "{self:?}");
        let is_logged = self.log.last().is_some_and(|(_, line)| line.contains(log_text));
        assert!(is_logged, "expected {log_text:?} in {self:?}");
    }

    /// Asserts `PAM_IGNORE`, with no log line and no message.
    #[track_caller]
    pub fn assert_skipped(&self) {
        assert_eq!(self.code, PAM_IGNORE, "{self:?}");
        assert!(self.log.is_empty() && self.messages.is_empty(), "{self:?}");
    }
}

/// The hooks that decide, each with its code for a denied login.
pub const DENIAL_CODES: [(Hook, c_int); 2] =
    [(Hook::Account, PAM_PERM_DENIED), (Hook::OpenSession, PAM_SESSION_ERR)];

pub struct Transaction<'a> {
    /// Valid until `drop`.
    handle: *mut c_void,
    sandbox: &'a Sandbox,
    flags: c_int,
}

impl Sandbox {
    pub fn start_login(&self, user: &str, options: &str) -> Transaction<'_> {
        self.start_transaction("sshd", user, options)
    }

    pub fn start_transaction(&self, service: &str, user: &str, options: &str) -> Transaction<'_> {
        // With this control, libpam returns the module's own code, `PAM_IGNORE` included.
        let rule = format!("[default=done] {MODULE_PATH} {options}");
        let path = format!("{}/{service}", SERVICE_DIRECTORY.to_str().unwrap());
        self.write_file(path, &format!("account {rule}\nsession {rule}\n"));
        let [service, user] = [service, user].map(|text| CString::new(text).unwrap());
        let conversation = Conversation { function: record_message, data: ptr::null_mut() };
        let (directory, mut handle) = (SERVICE_DIRECTORY.as_ptr(), ptr::null_mut());
        // SAFETY: all pointers are valid for the call, and libpam copies their targets.
        let status = unsafe {
            pam_start_confdir(
                service.as_ptr(),
                user.as_ptr(),
                &conversation,
                directory,
                &mut handle,
            )
        };
        assert_eq!(status, 0);
        Transaction { handle, sandbox: self, flags: 0 }
    }
}

impl Transaction<'_> {
    pub fn run_hook(&self, hook: Hook) -> HookResult {
        let function = match hook {
            Hook::Account => pam_acct_mgmt,
            Hook::OpenSession => pam_open_session,
            Hook::CloseSession => pam_close_session,
        };
        // SAFETY: the handle is valid.
        let code = unsafe { function(self.handle, self.flags) };
        HookResult { code, log: self.sandbox.take_log(), messages: MESSAGES.take() }
    }

    pub fn set_silent(&mut self) {
        self.flags = PAM_SILENT as c_int;
    }

    pub fn set_item(&self, item: c_int, value: &CStr) {
        // SAFETY: the handle is valid, and libpam copies the string.
        assert_eq!(unsafe { pam_set_item(self.handle, item, value.as_ptr()) }, 0);
    }

    pub fn get_tty(&self) -> Option<String> {
        let mut value = ptr::null();
        // SAFETY: the handle is valid, and `PAM_TTY` is null or a C string.
        unsafe {
            assert_eq!(pam_get_item(self.handle, PAM_TTY, &mut value), 0);
            copy_string(value)
        }
    }

    pub fn set_variable(&self, assignment: &CStr) {
        // SAFETY: the handle is valid, and libpam copies the string.
        assert_eq!(unsafe { pam_putenv(self.handle, assignment.as_ptr()) }, 0);
    }

    pub fn get_variable(&self, name: &CStr) -> Option<String> {
        // SAFETY: the handle is valid, and the result is null or a C string.
        unsafe { copy_string(pam_getenv(self.handle, name.as_ptr())) }
    }
}

impl Drop for Transaction<'_> {
    fn drop(&mut self) {
        // SAFETY: the handle is valid, and is not used again.
        unsafe { pam_end(self.handle, 0) };
    }
}

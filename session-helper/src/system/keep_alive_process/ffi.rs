//! The application side of libpam, as far as opening a session needs it.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::{io, ptr};

const PAM_CONV_ERR: c_int = 19;

#[repr(C)]
struct Conversation {
    function: extern "C" fn(c_int, *mut c_void, *mut c_void, *mut c_void) -> c_int,
    data: *mut c_void,
}

#[link(name = "pam")]
unsafe extern "C" {
    fn pam_start(
        service: *const c_char,
        user: *const c_char,
        conversation: *const Conversation,
        handle: *mut *mut c_void,
    ) -> c_int;
    fn pam_putenv(handle: *mut c_void, assignment: *const c_char) -> c_int;
    fn pam_getenv(handle: *mut c_void, name: *const c_char) -> *const c_char;
    fn pam_open_session(handle: *mut c_void, flags: c_int) -> c_int;
    fn pam_close_session(handle: *mut c_void, flags: c_int) -> c_int;
}

extern "C" fn reject_conversation(
    _: c_int,
    _: *mut c_void,
    _: *mut c_void,
    _: *mut c_void,
) -> c_int {
    PAM_CONV_ERR
}

/// A handle that stays valid until the process exits.
pub struct Pam(*mut c_void);

impl Pam {
    pub fn start(service: &str, user: &str) -> io::Result<Self> {
        let (service, user) = (CString::new(service)?, CString::new(user)?);
        let conversation = Conversation { function: reject_conversation, data: ptr::null_mut() };
        let mut handle = ptr::null_mut();
        // SAFETY: every pointer is valid for the call, and libpam copies what it keeps.
        let code =
            unsafe { pam_start(service.as_ptr(), user.as_ptr(), &conversation, &mut handle) };
        check_code("pam_start", code).map(|()| Self(handle))
    }

    pub fn putenv(&mut self, assignment: &str) -> io::Result<()> {
        let assignment = CString::new(assignment)?;
        // SAFETY: the handle is valid, and libpam copies the C string.
        check_code("pam_putenv", unsafe { pam_putenv(self.0, assignment.as_ptr()) })
    }

    pub fn has_variable(&self, name: &CStr) -> bool {
        // SAFETY: the handle is valid, and the result is not dereferenced.
        !unsafe { pam_getenv(self.0, name.as_ptr()) }.is_null()
    }

    pub fn open_session(&mut self) -> io::Result<()> {
        // SAFETY: the handle is valid.
        check_code("pam_open_session", unsafe { pam_open_session(self.0, 0) })
    }

    pub fn close_session(&mut self) -> io::Result<()> {
        // SAFETY: the handle is valid.
        check_code("pam_close_session", unsafe { pam_close_session(self.0, 0) })
    }
}

fn check_code(call: &str, code: c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        _ => Err(io::Error::other(format!("{call} failed with PAM code {code}"))),
    }
}

//! The libpam calls that pam-bindings lacks.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int};

use pam::module::PamHandle;

#[link(name = "pam")]
unsafe extern "C" {
    fn pam_getenv(pam: *const PamHandle, name: *const c_char) -> *const c_char;
    fn pam_putenv(pam: *mut PamHandle, assignment: *const c_char) -> c_int;
    fn pam_syslog(pam: *const PamHandle, priority: c_int, format: *const c_char, ...);
}

pub fn syslog(pam: &PamHandle, priority: c_int, line: &str) {
    let Ok(line) = CString::new(line) else { return };
    // SAFETY: the handle is live, and the format takes exactly the one C string that follows it.
    unsafe { pam_syslog(pam, priority, c"%s".as_ptr(), line.as_ptr()) }
}

pub fn getenv(pam: &PamHandle, name: &str) -> Option<String> {
    let name = CString::new(name).ok()?;
    // SAFETY: the handle is live and the name is a C string.
    let value = unsafe { pam_getenv(pam, name.as_ptr()) };
    // SAFETY: a result that is not null is a C string, valid until the next pam_putenv.
    (!value.is_null()).then(|| unsafe { CStr::from_ptr(value) }.to_string_lossy().into_owned())
}

/// Sets a variable given as `NAME=value`, or removes one given as `NAME`. Returns whether it did.
pub fn putenv(pam: &mut PamHandle, assignment: &str) -> bool {
    // SAFETY: the handle is live, and libpam copies the C string.
    CString::new(assignment).is_ok_and(|text| unsafe { pam_putenv(pam, text.as_ptr()) } == 0)
}

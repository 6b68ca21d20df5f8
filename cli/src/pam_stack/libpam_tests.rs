//! Compares the evaluator with the real libpam, on service files in a temporary directory.
#![allow(unsafe_code)]

use std::ffi::{CString, c_char, c_int, c_void};
use std::ptr;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::control::ReturnCode;
use super::dispatch::trace_stack;
use super::evaluate::{Decision, Evaluator, is_module_installed};
use super::expand::Entry;
use super::fixture::{Fixture, create_evaluator};
use super::subject::{Principal, Subject};

const PAM_RHOST: c_int = 4;
const PAM_NEW_AUTHTOK_REQD: c_int = 12;
const PAM_CONV_ERR: c_int = 19;

#[repr(C)]
struct Conversation(
    extern "C" fn(c_int, *mut c_void, *mut c_void, *mut c_void) -> c_int,
    *mut c_void,
);

#[link(name = "pam")]
unsafe extern "C" {
    fn pam_start_confdir(
        service: *const c_char,
        user: *const c_char,
        conversation: *const Conversation,
        directory: *const c_char,
        handle: *mut *mut c_void,
    ) -> c_int;
    fn pam_set_item(handle: *mut c_void, item: c_int, value: *const c_char) -> c_int;
    fn pam_acct_mgmt(handle: *mut c_void, flags: c_int) -> c_int;
    fn pam_end(handle: *mut c_void, status: c_int) -> c_int;
}

extern "C" fn refuse_conversation(
    _: c_int,
    _: *mut c_void,
    _: *mut c_void,
    _: *mut c_void,
) -> c_int {
    PAM_CONV_ERR
}

/// Whether libpam's account phase of the service `sshd` passes.
fn run_libpam(fixture: &Fixture, user: &str) -> bool {
    let directory = CString::new(fixture.files.directory.to_str().unwrap()).unwrap();
    let (user, mut handle) = (CString::new(user).unwrap(), ptr::null_mut());
    let conversation = Conversation(refuse_conversation, ptr::null_mut());
    // SAFETY: the strings and the conversation outlive the handle, which is used only after
    // pam_start_confdir has succeeded and not after pam_end.
    unsafe {
        let started = pam_start_confdir(
            c"sshd".as_ptr(),
            user.as_ptr(),
            &conversation,
            directory.as_ptr(),
            &mut handle,
        );
        assert_eq!(started, 0);
        pam_set_item(handle, PAM_RHOST, c"127.0.0.1".as_ptr());
        let status = pam_acct_mgmt(handle, 0);
        pam_end(handle, status);
        status == 0 || status == PAM_NEW_AUTHTOK_REQD
    }
}

/// Up to four rules whose modules return a fixed code, or which are one of `extra_rules`.
fn generate_rules(extra_rules: &str) -> impl Strategy<Value = String> + use<> {
    let pair = "(success|ignore|perm_denied|module_unknown|new_authtok_reqd|default) ?= ?(ok|done|bad|die|ignore|reset|1|2|3)";
    let control = format!(
        "(required|Requisite|sufficient|optional|\\[({pair} ){{1,3}}\\]|\\[success=(ok|done|1|2) default=ignore\\])"
    );
    let module = "(pam_debug[.]so acct=(success|success|ignore|perm_denied|auth_err|new_authtok_reqd)|pam_permit[.]so|pam_missing[.]so)";
    let rule = format!("-?account {control} {module}");
    prop::string::string_regex(&format!(
        "(({rule}|{rule}|{rule}|session required pam_deny[.]so{extra_rules})\n){{1,4}}"
    ))
    .unwrap()
}

fn predict_fixed_code(entry: &Entry) -> Vec<ReturnCode> {
    use ReturnCode::*;
    let named = entry.rule.get_arguments().first().and_then(|argument| {
        [Success, Ignore, PermDenied, AuthErr, NewAuthtokReqd]
            .into_iter()
            .find(|code| argument[5..] == *code.get_name())
    });
    vec![named.unwrap_or(if entry.rule.get_module_name() == "pam_permit.so" {
        Success
    } else {
        ModuleUnknown
    })]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..Default::default() })]

    #[test]
    fn dispatch_agrees_with_libpam(
        sshd in generate_rules("|account (include|substack) DIR/(outer|inner)"),
        outer in generate_rules("|account (include|substack) DIR/inner"),
        inner in generate_rules(""),
    ) {
        let fixture = Fixture::new(&[("sshd", &sshd), ("outer", &outer), ("inner", &inner)]);
        let traces = trace_stack(&fixture.files.expand("sshd").unwrap().account, predict_fixed_code).unwrap();
        prop_assert_eq!(traces.len(), 1);
        prop_assert_eq!(traces[0].is_success(), run_libpam(&fixture, "root"));
    }

    #[test]
    fn lists_agree_with_their_modules(
        module in "pam_succeed_if[.]so( quiet| user (=|!=|in|notin|ingroup|notingroup|=~) (root|daemon|bin:daemon|r\\*)| uid (<|<=|>|>=|eq|ne) [012]| service (=|!~) ssh[d*]){1,3}\
            |pam_access[.]so( nodefgroup)? accessfile=DIR/table\
            |pam_listfile[.]so item=(user|group) sense=(allow|deny) onerr=(fail|succeed) file=DIR/(names|names|missing)",
        table in "(([+-] ?:( (ALL|root|Daemon|bin|\\(daemon\\)|nogroup)( EXCEPT (root|\\(bin\\)))?,?){1,2}: ?(ALL|ALL|LOCAL|ALL EXCEPT LOCAL)|#-:ALL:ALL|)\r?\n){0,4}",
        names in "((root|daemon|nogroup|# bin| bin)\r?\n){0,3}",
        user in "root|daemon|bin|nobody",
    ) {
        let sshd = format!("account required {module}\nsession required pam_permit.so\n");
        let fixture = Fixture::new(&[("sshd", &sshd), ("table", &table), ("names", &names)]);
        let strict_locations = vec![format!("{}:1", fixture.files.resolve("sshd").display())];
        let evaluator = Evaluator { is_installed: is_module_installed, strict_locations, ..create_evaluator() };
        let subject = Subject::from_principal(&Principal::User(user.clone()));
        let decision = evaluator.evaluate(&fixture.files.expand("sshd").unwrap(), &subject).unwrap();
        prop_assert!(!matches!(decision, Decision::Unknown(_)));
        prop_assert_eq!(decision == Decision::Admitted, run_libpam(&fixture, &user));
    }
}

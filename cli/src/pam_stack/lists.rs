//! The modules that decide by a list of users or groups: pam_succeed_if, pam_access and pam_listfile.
//! Throughout, `None` means that the result depends on something that is not known here.

use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;

use nix::unistd::{Group, User};

use super::control::ReturnCode;
use super::parse::Rule;
use super::subject::{Principal, Subject};
use crate::system::files::read_text;
use crate::system::{Host, accounts};

const SUCCEED_IF_FLAGS: [&str; 5] = ["audit", "debug", "quiet", "quiet_fail", "quiet_success"];

pub fn is_list(rule: &Rule) -> bool {
    ["pam_succeed_if.so", "pam_access.so", "pam_listfile.so"].contains(&rule.get_module_name())
}

pub fn get_failure_code(rule: &Rule) -> ReturnCode {
    if rule.get_module_name() == "pam_access.so" {
        ReturnCode::PermDenied
    } else {
        ReturnCode::AuthErr
    }
}

pub fn predict(host: &Host, rule: &Rule, subject: &Subject, service: &str) -> Option<ReturnCode> {
    let is_success = match rule.get_module_name() {
        "pam_access.so" => match_access_table(host, rule, subject),
        "pam_listfile.so" => return predict_listfile(host, rule, subject),
        _ => {
            match_all(list_conditions(rule).chunks(3).map(|c| match_condition(c, subject, service)))
        }
    };
    Some(if is_success? { ReturnCode::Success } else { get_failure_code(rule) })
}

/// Everyone whom the rule treats differently from an unlisted user. `None` if that is no list of
/// names. A bound on the uid counts as an empty list if it separates only system accounts.
pub fn list_principals(host: &Host, rule: &Rule, uid_min: u32) -> Option<Vec<Principal>> {
    let lists: Option<Vec<_>> = match rule.get_module_name() {
        "pam_access.so" => {
            let table = read_access_table(host, rule)?;
            let tokens = table.iter().flat_map(|line| split_access_list(&line.users));
            tokens.map(|token| parse_access_token(token, rule)).collect()
        }
        "pam_listfile.so" => {
            let create_principal = match get_value(rule, "item")? {
                "user" => Principal::User,
                "group" => Principal::Group,
                _ => return None,
            };
            let names = read_text(&host.resolve(get_value(rule, "file")?)).unwrap_or_default();
            let names = names.lines().filter(|name| !name.is_empty() && !name.starts_with('#'));
            Some(vec![names.map(|name| create_principal(name.into())).collect()])
        }
        _ => list_conditions(rule).chunks(3).map(|c| parse_condition(c, uid_min)).collect(),
    };
    Some(lists?.concat())
}

fn get_value<'a>(rule: &'a Rule, key: &str) -> Option<&'a str> {
    rule.get_arguments()
        .into_iter()
        .rev()
        .find_map(|word| word.strip_prefix(key)?.strip_prefix('='))
}

fn match_all(results: impl Iterator<Item = Option<bool>>) -> Option<bool> {
    let results: Vec<_> = results.collect();
    if results.contains(&Some(false)) {
        Some(false)
    } else {
        (!results.contains(&None)).then_some(true)
    }
}

fn match_any(results: impl Iterator<Item = Option<bool>>) -> Option<bool> {
    match_all(results.map(|result| Some(!result?))).map(|matches_none| !matches_none)
}

fn list_conditions(rule: &Rule) -> Vec<&str> {
    rule.get_arguments().into_iter().filter(|word| !SUCCEED_IF_FLAGS.contains(word)).collect()
}

fn match_condition(condition: &[&str], subject: &Subject, service: &str) -> Option<bool> {
    let [field, test, right] = *condition else { return None };
    let left = match field.to_lowercase().as_str() {
        "user" | "login" | "name" => subject.name.clone(),
        "uid" => subject.uid.to_string(),
        "service" => service.into(),
        _ => return None,
    };
    let compare = || Some(left.parse::<i64>().ok()?.cmp(&right.parse().ok()?));
    let is_in_list = || right.split(':').any(|item| item == left);
    let is_in_group = || right.split(':').any(|group| subject.groups.contains(group));
    let is_in_netgroup = || Some(subject.netgroups.as_ref()?.contains(right));
    let matches_glob = || Some(glob::Pattern::new(right).ok()?.matches(&left));
    Some(match test.to_lowercase().as_str() {
        "<" | "lt" => compare()?.is_lt(),
        "<=" | "le" => compare()?.is_le(),
        ">" | "gt" => compare()?.is_gt(),
        ">=" | "ge" => compare()?.is_ge(),
        "eq" => compare()?.is_eq(),
        "ne" => compare()?.is_ne(),
        "=" => left == right,
        "!=" => left != right,
        "=~" | "glob" => matches_glob()?,
        "!~" | "noglob" => !matches_glob()?,
        "in" => is_in_list(),
        "notin" => !is_in_list(),
        "ingroup" => is_in_group(),
        "notingroup" => !is_in_group(),
        "innetgr" => is_in_netgroup()?,
        "notinnetgr" => !is_in_netgroup()?,
        _ => return None,
    })
}

fn parse_condition(condition: &[&str], uid_min: u32) -> Option<Vec<Principal>> {
    let [field, test, right] = *condition else { return None };
    let names = right.split(':').map(String::from);
    match (field.to_lowercase().as_str(), test.to_lowercase().as_str()) {
        ("service", _) => Some(Vec::new()),
        (_, "ingroup" | "notingroup") => Some(names.map(Principal::Group).collect()),
        (_, "innetgr" | "notinnetgr") => Some(vec![Principal::Netgroup(right.into())]),
        ("user" | "login" | "name", "=" | "!=" | "in" | "notin") => {
            Some(names.map(Principal::User).collect())
        }
        ("uid", "eq" | "ne" | "=" | "!=" | "in" | "notin") => {
            names.map(|uid| parse_uid_principal(&uid)).collect()
        }
        ("uid", _) => (right.parse::<u32>().ok()? <= uid_min).then(Vec::new),
        _ => None,
    }
}

fn parse_uid_principal(uid: &str) -> Option<Principal> {
    Some(Principal::User(accounts::find_user_by_uid(uid.parse().ok()?)?.name))
}

fn predict_listfile(host: &Host, rule: &Rule, subject: &Subject) -> Option<ReturnCode> {
    if get_value(rule, "apply").is_some() {
        return None;
    }
    let path = &host.resolve(get_value(rule, "file")?);
    match path.symlink_metadata() {
        Err(error) if error.kind() != ErrorKind::NotFound => return None,
        Err(_) if get_value(rule, "onerr") == Some("succeed") => return Some(ReturnCode::Success),
        Err(_) => return Some(ReturnCode::ServiceErr),
        Ok(file) if !file.is_file() || file.mode() & 0o002 != 0 => {
            return Some(ReturnCode::AuthErr);
        }
        Ok(_) => {}
    }
    let text = read_text(path).ok()?;
    let mut names = text.lines().filter(|name| !name.is_empty());
    let is_listed = match get_value(rule, "item")? {
        "user" => names.any(|name| name == subject.name),
        "group" => names.any(|name| subject.groups.contains(name)),
        _ => return None,
    };
    let is_allowed = match get_value(rule, "sense")? {
        "allow" => is_listed,
        "deny" => !is_listed,
        _ => return None,
    };
    Some(if is_allowed { ReturnCode::Success } else { ReturnCode::AuthErr })
}

/// A line of access.conf(5).
struct AccessLine {
    is_allowed: bool,
    users: String,
    origins: String,
}

fn read_access_table(host: &Host, rule: &Rule) -> Option<Vec<AccessLine>> {
    if get_value(rule, "fieldsep").or(get_value(rule, "listsep")).is_some() {
        return None;
    }
    let paths = match get_value(rule, "accessfile") {
        Some(path) => vec![host.resolve(path)],
        None => [host.resolve("/etc/security/access.conf")]
            .into_iter()
            .chain(host.list_drop_ins("/etc/security/access.d"))
            .collect(),
    };
    let texts: Vec<_> = paths.iter().map(|path| read_text(path).ok()).collect::<Option<_>>()?;
    // pam_access skips a last line that has no newline.
    let lines =
        texts.iter().flat_map(|text| text.split_inclusive('\n')).filter(|l| l.ends_with('\n'));
    let parse_line = |line: &str| {
        let [permission, users, origins] = line.trim_end().splitn(3, ':').collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let (is_allowed, users, origins) =
            (permission.starts_with('+'), users.into(), origins.into());
        permission.starts_with(['+', '-']).then_some(AccessLine { is_allowed, users, origins })
    };
    Some(lines.filter_map(parse_line).collect())
}

fn split_access_list(list: &str) -> Vec<&str> {
    list.split([',', ' ', '\t']).filter(|token| !token.is_empty()).collect()
}

fn match_access_list(tokens: &[&str], match_token: &impl Fn(&str) -> Option<bool>) -> Option<bool> {
    let is_except = |token: &&str| token.eq_ignore_ascii_case("EXCEPT");
    let (listed, rest) = tokens.split_at(tokens.iter().position(is_except).unwrap_or(tokens.len()));
    let is_listed = match_any(listed.iter().map(|&token| match_token(token)));
    let is_excepted =
        rest.get(1..).map_or(Some(false), |rest| match_access_list(rest, match_token));
    match_all([is_listed, is_excepted.map(|is_excepted| !is_excepted)].into_iter())
}

fn match_access_table(host: &Host, rule: &Rule, subject: &Subject) -> Option<bool> {
    let match_user = |token: &str| {
        if let Some(netgroup) = token.strip_prefix('@') {
            return Some(subject.netgroups.as_ref()?.contains(netgroup));
        }
        let group = token.strip_circumfix('(', ')').or(has_bare_groups(rule).then_some(token));
        let is_named = ["ALL", &subject.name].iter().any(|name| name.eq_ignore_ascii_case(token));
        // `USER@HOST`, and numeric ids, which only newer releases understand.
        let is_known = !token.contains('@') && token.parse::<u32>().is_err();
        is_known.then(|| is_named || group.is_some_and(|group| subject.groups.contains(group)))
    };
    // An ssh login always has a remote host, but it can be any.
    let match_origin = |token: &str| match token.to_uppercase().as_str() {
        "ALL" => Some(true),
        "LOCAL" => Some(false),
        _ => None,
    };
    let mut possible_results = Vec::new();
    for AccessLine { is_allowed, users, origins } in read_access_table(host, rule)? {
        let by_user = match_access_list(&split_access_list(&users), &match_user);
        let by_origin = match_access_list(&split_access_list(&origins), &match_origin);
        match match_all([by_user, by_origin].into_iter()) {
            Some(false) => {}
            Some(true) => return (!possible_results.contains(&!is_allowed)).then_some(is_allowed),
            None => possible_results.push(is_allowed),
        }
    }
    (!possible_results.contains(&false)).then_some(true)
}

fn has_bare_groups(rule: &Rule) -> bool {
    !rule.get_arguments().contains(&"nodefgroup")
}

fn parse_access_token(token: &str, rule: &Rule) -> Option<Vec<Principal>> {
    if ["ALL", "EXCEPT"].iter().any(|keyword| keyword.eq_ignore_ascii_case(token)) {
        return Some(Vec::new());
    } else if let Some(netgroup) = token.strip_prefix('@') {
        return Some(vec![Principal::Netgroup(netgroup.into())]);
    } else if let Some(group) = token.strip_circumfix('(', ')') {
        return Some(vec![Principal::Group(group.into())]);
    } else if token.contains('@') || token.parse::<u32>().is_ok() {
        return None;
    }
    // A bare name is a user's and a group's. A user's private group adds nobody.
    let user = User::from_name(token).ok()?;
    let is_private =
        |group: &Group| group.mem.is_empty() && user.as_ref().is_some_and(|u| u.gid == group.gid);
    let group =
        Group::from_name(token).ok()?.filter(|group| has_bare_groups(rule) && !is_private(group));
    let as_user = (user.is_some() || group.is_none()).then(|| Principal::User(token.into()));
    Some(as_user.into_iter().chain(group.map(|group| Principal::Group(group.name))).collect())
}

//! The session command and the credentials of a desktop.

use std::fs::Permissions;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use nix::unistd::{AccessFlags, access, gethostname};
use nrao_config::node::LoadedConfig;

use crate::system::Host;
use crate::system::accounts::get_current_user;
use crate::system::command::{is_on_path, run_with_stdin};

const SESSION_PROGRAMS: [&str; 5] =
    ["startxfce4", "mate-session", "startplasma-x11", "gnome-session", "x-session-manager"];
/// TigerVNC's directories in a user's home directory, newest first.
const USER_DIRECTORIES: [&str; 2] = [".config/tigervnc", ".vnc"];
/// VNC authentication uses only this many characters.
const PASSWORD_LENGTH: usize = 8;
const PASSWORD_ALPHABET: &[u8; 32] = b"abcdefghijkmnpqrstuvwxyz23456789";

/// The user's `xstartup`, or else `desktop_command`, or else the first installed desktop.
pub fn get_session_command(host: &Host) -> Result<Vec<String>> {
    let is_executable = |path: &PathBuf| access(path, AccessFlags::X_OK).is_ok();
    if let Some(xstartup) = list_user_files("xstartup")?.into_iter().find(is_executable) {
        return Ok(vec![xstartup.to_string_lossy().into()]);
    }
    match LoadedConfig::load(&host.root).config.desktop_command {
        command if command.is_empty() => {
            Ok(vec![find_program(&SESSION_PROGRAMS, "a desktop")?.into()])
        }
        command => Ok(command),
    }
}

/// The user's own password file, or else a new one in `directory` with the password in it.
pub fn prepare_password(directory: &Path) -> Result<(PathBuf, Option<String>)> {
    let is_usable = |path: &PathBuf| {
        path.metadata().is_ok_and(|metadata| {
            metadata.len() >= PASSWORD_LENGTH as u64 && metadata.permissions().mode() & 0o077 == 0
        })
    };
    if let Some(path) = list_user_files("passwd")?.into_iter().find(is_usable) {
        return Ok((path, None));
    }
    let to_character = |byte: u8| char::from(PASSWORD_ALPHABET[usize::from(byte) % 32]);
    let password = String::from_iter(generate_bytes::<PASSWORD_LENGTH>()?.map(to_character));
    let (path, mut command) = (directory.join("passwd"), Command::new("sh"));
    let program = find_program(&["tigervncpasswd", "vncpasswd"], "vncpasswd")?;
    command.args(["-c", r#"exec "$0" -f >"$1""#, program]).arg(&path);
    run_with_stdin(&mut command, &format!("{password}\n"))?;
    Ok((path, Some(password)))
}

/// Writes an Xauthority file with a new cookie. Without one, the server admits every local user.
/// xauth is not used: if SELinux denies it access to its stdin, it exits with 0 and writes nothing.
pub fn write_authority(path: &Path, display: u32) -> Result<()> {
    const FAMILY_LOCAL: u16 = 256;
    let (hostname, number, cookie) = (gethostname()?, display.to_string(), generate_bytes::<16>()?);
    let mut entry = FAMILY_LOCAL.to_be_bytes().to_vec();
    for field in [hostname.as_bytes(), number.as_bytes(), b"MIT-MAGIC-COOKIE-1", &cookie] {
        entry.extend(u16::try_from(field.len())?.to_be_bytes());
        entry.extend(field);
    }
    fs_err::write(path, entry)?;
    Ok(fs_err::set_permissions(path, Permissions::from_mode(0o600))?)
}

/// The first of `programs` that is on `PATH`.
pub fn find_program(programs: &[&'static str], description: &str) -> Result<&'static str> {
    programs.iter().copied().find(|program| is_on_path(program)).with_context(|| {
        format!("this node lacks {description}: none of {} is installed", programs.join(", "))
    })
}

fn list_user_files(name: &str) -> Result<[PathBuf; 2]> {
    let home = get_current_user()?.dir;
    Ok(USER_DIRECTORIES.map(|directory| home.join(directory).join(name)))
}

fn generate_bytes<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes)?;
    Ok(bytes)
}

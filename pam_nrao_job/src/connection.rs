//! The addresses of the connection that a login arrives on.

use std::net::SocketAddr;

use nix::sys::socket::{SockaddrStorage, getpeername, getsockname};
use nrao_protocol::message::Connection;

/// Queries the kernel, since pam_env can let a user set `SSH_CONNECTION`. sshd's connection has a
/// lower descriptor than any that an NSS module opens.
pub fn find_connection() -> Option<Connection> {
    (0..16).find_map(|descriptor| {
        let client = convert_address(&getpeername(descriptor).ok()?)?;
        Some(Connection { client, server: convert_address(&getsockname(descriptor).ok()?)? })
    })
}

fn convert_address(raw: &SockaddrStorage) -> Option<SocketAddr> {
    let v4 = raw.as_sockaddr_in().map(|&address| SocketAddr::from(address));
    let address = v4.or_else(|| raw.as_sockaddr_in6().map(|&address| address.into()))?;
    Some(SocketAddr::new(address.ip().to_canonical(), address.port()))
}

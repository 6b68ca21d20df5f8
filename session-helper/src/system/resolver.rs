//! Host name lookups through NSS, which can block, and the node's own subnets.

use std::net::{IpAddr, ToSocketAddrs};

use nix::ifaddrs::getifaddrs;
use nix::sys::socket::SockaddrStorage;

pub trait Resolver {
    fn lookup_name(&self, address: IpAddr) -> Option<String>;
    /// `name` may be a numeric address.
    fn lookup_addresses(&self, name: &str) -> Vec<IpAddr>;
}

pub struct SystemResolver;

impl Resolver for SystemResolver {
    fn lookup_name(&self, address: IpAddr) -> Option<String> {
        dns_lookup::lookup_addr(&address).ok().filter(|name| name.parse::<IpAddr>().is_err())
    }

    fn lookup_addresses(&self, name: &str) -> Vec<IpAddr> {
        (name, 0).to_socket_addrs().into_iter().flatten().map(|socket| socket.ip()).collect()
    }
}

pub fn is_in_own_subnet(address: IpAddr) -> bool {
    let get_bits = |raw: SockaddrStorage| match address {
        IpAddr::V4(_) => Some(u128::from(raw.as_sockaddr_in()?.ip().to_bits())),
        IpAddr::V6(_) => Some(raw.as_sockaddr_in6()?.ip().to_bits()),
    };
    let bits = match address {
        IpAddr::V4(address) => address.to_bits().into(),
        IpAddr::V6(address) => address.to_bits(),
    };
    let interfaces = getifaddrs().into_iter().flatten();
    let mut subnets =
        interfaces.filter_map(|i| Some((get_bits(i.address?)?, get_bits(i.netmask?)?)));
    subnets.any(|(own, netmask)| (own ^ bits) & netmask == 0)
}

#[cfg(test)]
mod tests {
    #[test]
    fn loopback_network_is_an_own_subnet_and_multicast_is_not() {
        assert!(super::is_in_own_subnet([127, 1, 2, 3].into()));
        assert!(!super::is_in_own_subnet([224, 0, 0, 1].into()));
    }
}

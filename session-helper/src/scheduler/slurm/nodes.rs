//! Tells whether a connection comes from a node of the cluster, with no request to the controller.

use std::collections::HashSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use nrao_protocol::deadline::Deadline;
use nrao_protocol::message::Connection;
use parking_lot::Mutex;

use super::config::SlurmConfig;
use super::hostlist::expand_hostlist;
use crate::system;
use crate::system::resolver::{Resolver, SystemResolver, is_in_own_subnet};
use crate::system::timeout::TimedCall;

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(3);
/// A cluster up to this size needs no reverse lookups: all its names can be resolved.
const MAX_NAMES_TO_RESOLVE: usize = 512;
const ADDRESS_LIFETIME: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct ClusterNodes {
    /// The lists from slurm.conf, and the names in them.
    names: Mutex<(Vec<String>, Arc<HashSet<String>>)>,
    addresses: Mutex<Option<(Deadline, HashSet<IpAddr>)>>,
}

impl ClusterNodes {
    pub fn has_client(
        self: &Arc<Self>,
        connection: Connection,
        config: Arc<SlurmConfig>,
        timeout: Duration,
    ) -> system::Result<bool> {
        let (nodes, client) = (Arc::clone(self), connection.client.ip());
        if client.is_loopback() || client == connection.server.ip() {
            return Ok(true);
        }
        let timeout = timeout.min(LOOKUP_TIMEOUT);
        let lookup = move || {
            nodes.has_address(
                client,
                config.get_hostlists(),
                config.has_dynamic_nodes() && is_in_own_subnet(client),
                &SystemResolver,
            )
        };
        // One per call, so that a slow lookup for one client does not fail those for others.
        TimedCall::new("host-lookup", 1).run(timeout, lookup)
    }

    fn has_address(
        &self,
        address: IpAddr,
        hostlists: &[String],
        may_be_dynamic: bool,
        resolver: &impl Resolver,
    ) -> bool {
        let names = self.get_names(hostlists);
        if names.contains(&address.to_string()) {
            return true;
        }
        if let Some(full_name) = resolver.lookup_name(address).map(|name| name.to_lowercase()) {
            // An address's owner chooses its reverse name, so a forward lookup must confirm it.
            // That of a short name stays in this node's own domains.
            let resolves_to_client =
                |name: &str| resolver.lookup_addresses(name).contains(&address);
            let short_name = full_name.split('.').next().unwrap_or_default();
            // A node's other interfaces have names such as `n01-ib`.
            let node_name = short_name.rsplit_once('-').map_or(short_name, |(node, _)| node);
            let is_listed =
                may_be_dynamic || names.contains(short_name) || names.contains(node_name);
            if (is_listed && resolves_to_client(short_name))
                || (names.contains(&full_name) && resolves_to_client(&full_name))
            {
                return true;
            }
        }
        if names.len() > MAX_NAMES_TO_RESOLVE {
            return false;
        }
        let Some(mut addresses) = self.addresses.try_lock_for(LOOKUP_TIMEOUT) else { return false };
        addresses.take_if(|(expiry, _)| expiry.is_expired());
        let (_, addresses) = addresses.get_or_insert_with(|| {
            let resolved = names.iter().flat_map(|name| resolver.lookup_addresses(name)).collect();
            (Deadline::after(ADDRESS_LIFETIME), resolved)
        });
        addresses.contains(&address)
    }

    fn get_names(&self, hostlists: &[String]) -> Arc<HashSet<String>> {
        let mut cached = self.names.lock();
        if cached.0 != hostlists {
            let names = hostlists.iter().flat_map(|list| expand_hostlist(list));
            *cached =
                (hostlists.into(), Arc::new(names.filter(|name| name != "default").collect()));
            if let Some(mut addresses) = self.addresses.try_lock() {
                *addresses = None;
            }
        }
        Arc::clone(&cached.1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The last byte of an address, its reverse name, and the name that resolves to it.
    const HOSTS: [(u8, &str, &str); 6] = [
        (1, "N001.example.org", "n001"),
        (2, "n002-ib.example.org", "n002-ib"),
        (3, "", "n003"),
        (4, "n004.attacker.example", "n004.attacker.example"),
        (5, "login.example.org", "login"),
        (6, "", ""),
    ];

    struct FakeResolver;

    fn make_address(last_byte: u8) -> IpAddr {
        [192, 0, 2, last_byte].into()
    }

    impl Resolver for FakeResolver {
        fn lookup_name(&self, address: IpAddr) -> Option<String> {
            let host =
                HOSTS.iter().find(|host| make_address(host.0) == address && !host.1.is_empty());
            host.map(|host| host.1.into())
        }

        fn lookup_addresses(&self, name: &str) -> Vec<IpAddr> {
            HOSTS.iter().filter(|host| host.2 == name).map(|host| make_address(host.0)).collect()
        }
    }

    fn find_nodes(hostlist: &str, may_be_dynamic: bool) -> Vec<u8> {
        let (nodes, lists) = (ClusterNodes::default(), [hostlist.into()]);
        let is_node = |&byte: &u8| {
            nodes.has_address(make_address(byte), &lists, may_be_dynamic, &FakeResolver)
        };
        (1..=6).filter(is_node).collect()
    }

    #[test]
    fn only_confirmed_names_and_listed_addresses_are_nodes() {
        assert_eq!(find_nodes("n[001-100]", false), [1, 2, 3]);
        assert_eq!(find_nodes("n[001-999],192.0.2.[6-7]", false), [1, 2, 6]);
        assert_eq!(find_nodes("", true), [1, 2, 5]);
    }
}

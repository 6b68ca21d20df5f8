//! `nrao-job repair-sockets`, which the packages run after they restart the helper.

use anyhow::Result;

use crate::setup::helper_service;
use crate::system::Host;
use crate::system::accounts::require_root;

pub fn run(host: &Host) -> Result<()> {
    require_root()?;
    helper_service::repair_sockets(host)
}

//! Runs the built `nrao-job` against a temporary root directory, stand-ins for the programs that it
//! calls, and a fake helper. Needs unprivileged user namespaces.
#![cfg(test)]

mod desktop;
mod doctor;
mod enable;
mod helper_service;
mod htcondor;
mod queries;
mod sandbox;
mod slurm;

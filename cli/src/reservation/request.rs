//! The arguments for a new reservation, and the request to the scheduler that they result in.

use std::num::NonZeroU32;

use anyhow::{Context, Result, ensure};
use nrao_config::submit::{Fraction, Shape, SubmitConfig};
use nrao_config::units::{Megabytes, Seconds};

use super::{SubmitContext, shapes};
use crate::backend::model::{Reservation, State, SubmitRequest};
use crate::backend::parse_safe_token;
use crate::system::accounts::get_current_user;

const DEFAULT_TIME: Seconds = Seconds(86400);

#[derive(clap::Args)]
pub struct ReserveArgs {
    /// One of the site's shapes, which `free` lists
    #[arg(long, conflicts_with_all = ["cpus", "mem", "gpus"])]
    shape: Option<String>,
    /// The number of CPUs [default: 1]
    #[arg(long)]
    cpus: Option<NonZeroU32>,
    /// The memory, such as 8G [default: 2G]
    #[arg(long, value_name = "SIZE")]
    mem: Option<Megabytes>,
    /// The number of GPUs [default: 0]
    #[arg(long)]
    gpus: Option<u32>,
    /// For how long, such as 14d, 36h or 7-00:00:00
    #[arg(long)]
    time: Option<Seconds>,
    /// On this node
    #[arg(long, value_name = "NAME", value_parser = parse_safe_token)]
    node: Option<String>,
    /// Where to send the mail when it starts; by default to your account
    #[arg(long, value_name = "ADDRESS", value_parser = parse_safe_token)]
    mail: Option<String>,
    /// Send no mail
    #[arg(long, conflicts_with = "mail")]
    no_mail: bool,
}

impl ReserveArgs {
    /// Whether any argument describes the reservation itself.
    pub fn has_requirements(&self) -> bool {
        self.has_resources() || self.shape.is_some() || self.time.is_some() || self.node.is_some()
    }

    fn has_resources(&self) -> bool {
        self.cpus.is_some() || self.mem.is_some() || self.gpus.is_some()
    }

    pub fn submit(&self, context: &SubmitContext) -> Result<Reservation> {
        let request = self.build_request(context)?;
        Ok(Reservation {
            job: context.backend.submit_reservation(&request)?,
            state: State::Pending,
            reason: None,
            node: None,
            seconds_left: Some(request.time_limit.0),
            time_limit: Some(request.time_limit),
        })
    }

    fn build_request(&self, context: &SubmitContext) -> Result<SubmitRequest> {
        let config = &context.config;
        let default = config.default_time.unwrap_or(DEFAULT_TIME).0;
        let default = Seconds(config.max_time.map_or(default, |max| default.min(max.0)));
        let time_limit = self.time.unwrap_or(default);
        context.check_time_limit(time_limit)?;

        let shape = self.select_shape(config)?;
        let (resources, excluded_nodes) = if shapes::depends_on_node(&shape) {
            let mut nodes = context.backend.list_nodes()?;
            if let Some(name) = &self.node {
                nodes.retain(|node| node.has_name(name));
                ensure!(!nodes.is_empty(), "{name} is not among the nodes that `free` lists");
            }
            shapes::resolve_on_nodes(&nodes, &shape)?
        } else {
            (shapes::get_fixed_resources(&shape), Vec::new())
        };
        let mail = self.get_mail_address(config)?;
        Ok(SubmitRequest {
            resources,
            is_whole_node: shape.node == Some(Fraction(1.0))
                && shape.cpus.is_none()
                && shape.memory.is_none(),
            time_limit,
            node: self.node.clone(),
            excluded_nodes: excluded_nodes.iter().flat_map(|name| parse_safe_token(name)).collect(),
            command: mail.map_or("nrao-job keep".into(), |mail| format!("nrao-job keep {mail}")),
        })
    }

    fn get_mail_address(&self, config: &SubmitConfig) -> Result<Option<String>> {
        if self.no_mail || self.mail.is_some() {
            return Ok(self.mail.clone());
        }
        let domain = config.mail_domain.as_ref().map_or_default(|domain| format!("@{domain}"));
        let address = parse_safe_token(&(get_current_user()?.name + &domain));
        address.map(Some).context("add --mail ADDRESS or --no-mail")
    }

    fn select_shape(&self, config: &SubmitConfig) -> Result<Shape> {
        let default = config.default_shape.as_ref().filter(|_| !self.has_resources());
        let Some(name) = self.shape.as_ref().or(default) else {
            return Ok(Shape {
                cpus: self.cpus,
                memory: self.mem,
                gpus: self.gpus,
                ..Shape::default()
            });
        };
        let shapes = shapes::list_shapes(config);
        let found = shapes.iter().find(|(known, _)| known.eq_ignore_ascii_case(name));
        found.map(|(_, shape)| *shape).with_context(|| {
            let names: Vec<_> = shapes.keys().map(String::as_str).collect();
            format!("there is no shape {name:?}, only: {}", names.join(", "))
        })
    }
}

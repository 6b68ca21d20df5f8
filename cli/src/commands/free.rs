//! `nrao-job free`.

use anyhow::Result;
use nrao_config::units::Megabytes;
use serde::Serialize;

use super::CommonArgs;
use crate::backend::model::Node;
use crate::output::{self, format_optional};
use crate::reservation::shapes::{list_shapes, resolve_on_node};
use crate::system::Host;

#[derive(Serialize)]
struct Row<'a> {
    #[serde(flatten)]
    node: &'a Node,
    /// Those that fit in the free resources.
    shapes: Vec<&'a str>,
}

pub fn run(host: &Host, common: &CommonArgs) -> Result<()> {
    let context = common.load_context(host)?;
    let (nodes, shapes) = (context.backend.list_nodes()?, list_shapes(&context.config));
    let rows = nodes.iter().map(|node| {
        let fits = |shape| {
            resolve_on_node(node, shape).is_some_and(|resources| resources.fits_in(node.free))
        };
        let fitting = shapes.iter().filter(|(_, shape)| fits(shape));
        Row { node, shapes: fitting.map(|(name, _)| name.as_str()).collect() }
    });
    let rows: Vec<_> = rows.collect();
    let format_row = |Row { node: Node { name, state, total, free, .. }, shapes }: &Row| {
        [
            name.clone(),
            state.clone(),
            format!("{} of {}", free.cpus, total.cpus),
            format!("{} of {}", Megabytes(free.memory_mb), Megabytes(total.memory_mb)),
            format!("{} of {}", free.gpus, total.gpus),
            format_optional((!shapes.is_empty()).then(|| shapes.join(","))),
        ]
    };
    output::print(common.json, &rows, || {
        let headers = ["NODE", "STATE", "FREE-CPUS", "FREE-MEMORY", "FREE-GPUS", "SHAPES"];
        let names: Vec<_> = shapes.keys().map(String::as_str).collect();
        output::format_table(headers, rows.iter().map(format_row))
            + &format!("\nAll shapes: {}\n", names.join(", "))
    })
}

//! The resources that a shape stands for on the site's nodes.

use std::collections::BTreeMap;
use std::num::NonZeroU32;

use anyhow::{Context, Result};
use nrao_config::submit::{Fraction, Shape, SubmitConfig};

use crate::backend::model::{Node, Resources};
use crate::backend::{MEMORY_GRANULARITY_MB, SOCKETS_HINT};

/// Enough for a small desktop.
const DEFAULT_MEMORY_MB: u64 = 2048;

pub fn list_shapes(config: &SubmitConfig) -> BTreeMap<String, Shape> {
    let create_shape = |fraction| Shape { node: Some(Fraction(fraction)), ..Shape::default() };
    match config.shapes.is_empty() {
        true => [("node".into(), create_shape(1.0)), ("half".into(), create_shape(0.5))].into(),
        false => config.shapes.clone(),
    }
}

pub fn depends_on_node(shape: &Shape) -> bool {
    shape.node.is_some() || shape.sockets.is_some()
}

/// For a shape that does not depend on the node.
pub fn get_fixed_resources(shape: &Shape) -> Resources {
    apply_overrides(shape, Resources { cpus: 1, memory_mb: DEFAULT_MEMORY_MB, gpus: 0 })
}

fn apply_overrides(shape: &Shape, resources: Resources) -> Resources {
    Resources {
        cpus: shape.cpus.map_or(resources.cpus, NonZeroU32::get),
        memory_mb: shape.memory.map_or(resources.memory_mb, |memory| memory.0),
        gpus: shape.gpus.unwrap_or(resources.gpus),
    }
}

/// `None` if the node is too small for the shape.
pub fn resolve_on_node(node: &Node, shape: &Shape) -> Option<Resources> {
    let fraction = match (shape.node, shape.sockets) {
        (Some(Fraction(fraction)), _) => fraction,
        (None, Some(sockets)) => f64::from(sockets.get()) / f64::from(node.sockets?),
        (None, None) => {
            return Some(get_fixed_resources(shape))
                .filter(|resources| resources.fits_in(node.total));
        }
    };
    // The epsilon keeps a rounding error from making 3 * (1 / 3) less than 1.
    let scale = |total: f64| (total * fraction + 1e-6).floor();
    let Resources { cpus, memory_mb, gpus } = node.total;
    let resources = Resources {
        cpus: (scale(cpus.into()) as u32).max(1),
        // Rounded down, so that two halves still fit after the scheduler has rounded them up.
        memory_mb: (scale(memory_mb as f64) as u64 / MEMORY_GRANULARITY_MB).max(1)
            * MEMORY_GRANULARITY_MB,
        gpus: scale(gpus.into()) as u32,
    };
    Some(apply_overrides(shape, resources)).filter(|resources| resources.fits_in(node.total))
}

/// Where nodes differ, the resources that are free on most of them, or else fit most of them. Also
/// returns the nodes on which the shape resolves to other resources.
pub fn resolve_on_nodes(nodes: &[Node], shape: &Shape) -> Result<(Resources, Vec<String>)> {
    let mut counts = BTreeMap::<Resources, (u32, u32)>::new();
    for (node, resources) in
        nodes.iter().filter_map(|node| Some((node, resolve_on_node(node, shape)?)))
    {
        let (free_count, total_count) = counts.entry(resources).or_default();
        *free_count += u32::from(resources.fits_in(node.free));
        *total_count += 1;
    }
    let best = counts.into_iter().max_by_key(|&(_, count)| count);
    let (resources, _) =
        best.with_context(|| format!("no node can fit that shape; {SOCKETS_HINT}"))?;
    let others = nodes.iter().filter(|node| resolve_on_node(node, shape) != Some(resources));
    Ok((resources, others.map(|node| node.name.clone()).collect()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_node(name: &str, cpus: u32, is_free: bool) -> Node {
        let total = Resources { cpus, memory_mb: u64::from(cpus) * 1024, gpus: 3 };
        let free = if is_free { total } else { Resources::default() };
        Node { name: name.into(), total, free, sockets: Some(3), ..Node::default() }
    }

    #[test]
    fn fraction_resolves_on_the_node_that_is_free() {
        let socket = Shape { sockets: NonZeroU32::new(1), ..Shape::default() };
        let mut nodes = [
            create_node("a", 12, false),
            create_node("b", 12, false),
            create_node("big", 48, true),
        ];
        let third = |cpus| Resources { cpus, memory_mb: u64::from(cpus) * 1024, gpus: 1 };
        assert_eq!(
            resolve_on_nodes(&nodes, &socket).unwrap(),
            (third(16), vec!["a".into(), "b".into()])
        );
        nodes[2].free = Resources::default();
        assert_eq!(resolve_on_nodes(&nodes, &socket).unwrap(), (third(4), vec!["big".into()]));
        assert!(resolve_on_nodes(&nodes, &Shape { gpus: Some(4), ..socket }).is_err());
    }
}

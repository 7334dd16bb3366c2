//! Plans groups. The layers of a model have the same few plans, so those are shared.

use super::graph::Graph;
use super::group::{Group, Work};
use crate::{Device, Plan, Refusal, Tensor};
use std::collections::VecDeque;
use std::sync::Arc;

/// The plans that are remembered. It is more than a layer has, and keeps the search short in a graph that never repeats.
const KEPT_PLANS: usize = 128;

struct Known {
    work: Work,
    results: Vec<Tensor>,
    plan: Result<Arc<Plan>, Refusal>,
}

pub(super) struct Planner<'a> {
    device: &'a Device,
    /// The newest first.
    known: VecDeque<Known>,
}

impl<'a> Planner<'a> {
    pub fn new(device: &'a Device) -> Self {
        Self { device, known: VecDeque::new() }
    }

    pub fn plan(&mut self, graph: &Graph, group: &Group) -> Result<Arc<Plan>, Refusal> {
        let results = Vec::from_iter(group.results(graph));
        if let Some(known) = self.known.iter().find(|known| known.results == results && known.work == group.work) {
            return known.plan.clone();
        }
        let plan = match &group.work {
            Work::Op(op) => self.device.plan(op, &results[0]),
            Work::Products(products) => self.device.plan_products(products, &results),
        };
        let plan = plan.map(Arc::new);
        self.known.truncate(KEPT_PLANS - 1);
        self.known.push_front(Known { work: group.work.clone(), results, plan: plan.clone() });
        plan
    }
}

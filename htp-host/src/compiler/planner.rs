//! Plans groups. The layers of a model have the same few plans, so those are shared.

use super::group::Work;
use crate::plan::Resident;
use crate::{Device, Plan, Refusal, Tensor};
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;

/// How many plans are remembered. It is more than a layer has, and keeps the search short in a graph that never
/// repeats.
const KEPT_PLANS: usize = 256;

/// A request that has been planned, and its outcome.
struct Known {
    device: Device,
    work: Rc<Work>,
    results: Vec<Tensor>,
    resident: Option<Resident>,
    plan: Result<Arc<Plan>, Refusal>,
}

/// A device's planner, with a cache. Equal requests get the same `Arc`, which `partition` takes as a sign of like
/// groups.
pub(super) struct Planner<'a> {
    device: &'a Device,
    /// The remembered plans, the oldest first.
    known: VecDeque<Known>,
    /// The index after that of the last one that was asked for.
    next: usize,
}

impl<'a> Planner<'a> {
    pub fn new(device: &'a Device) -> Self {
        Self { device, known: VecDeque::new(), next: 0 }
    }

    pub fn device(&self) -> &'a Device {
        self.device
    }

    /// Plans some work to run on its own. It also gives a copy of the work, which equal requests share.
    pub fn plan_alone(&mut self, work: &Work, results: &[Tensor]) -> Result<(Rc<Work>, Arc<Plan>), Refusal> {
        let known = self.find(*self.device, work, results, None);
        Ok((known.work.clone(), known.plan.clone()?))
    }

    /// Plans some work for a changed copy of the device, such as one with less VTCM, or finds that plan in the cache.
    /// `resident` is for a region's products on HMX, and says how they use what is in VTCM.
    pub fn plan_on(
        &mut self,
        device: Device,
        work: &Work,
        results: &[Tensor],
        resident: Option<Resident>,
    ) -> Result<Arc<Plan>, Refusal> {
        self.find(device, work, results, resident).plan.clone()
    }

    /// Looks a request up among the last `KEPT_PLANS`, and plans it if it is new. A refusal is remembered too. `resident` is
    /// for products of a region, and says how they use VTCM.
    fn find(&mut self, device: Device, work: &Work, results: &[Tensor], resident: Option<Resident>) -> &Known {
        let is_same = |known: &Known| {
            known.device == device && known.resident == resident && known.results == results && *known.work == *work
        };
        // Layers ask in the same order, so the search starts after the last hit.
        let mut order = (self.next..self.known.len()).chain(0..self.next);
        let index = order.find(|&index| is_same(&self.known[index])).unwrap_or_else(|| {
            let plan = match (work, resident) {
                (Work::Op(op), _) => device.plan(op, &results[0]),
                (Work::Products(products), None) => device.plan_products(products, results),
                (Work::Products(products), Some(how)) => device.plan_resident(products, results, how),
            };
            if self.known.len() == KEPT_PLANS {
                self.known.pop_front();
            }
            let work = Rc::new(work.clone());
            self.known.push_back(Known { device, work, results: results.into(), resident, plan: plan.map(Arc::new) });
            self.known.len() - 1
        });
        self.next = index + 1;
        &self.known[index]
    }
}

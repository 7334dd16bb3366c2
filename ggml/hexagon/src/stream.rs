//! Computes graphs, each by its [schedule](crate::schedule).
//!
//! The CPU's code computes what the DSP cannot and no other backend could: a declined node whose result lies in our memory,
//! a node that works in place in another backend's, and a task whose operands turn out to be unfit.

use crate::buffer::Location;
use crate::compiled::Compiled;
use crate::device::Npu;
use crate::in_place::StaleCopy;
use crate::pipeline::{Pipeline, Recorded, is_exposed};
use crate::reduce::Reducer;
use crate::schedule::{Piece, Schedules};
use crate::verbose::{self, Profile};
use ggml_backend::{Backend, Communicator, Event, Graph, Result, Tensor};
use htp_host::{BoundProgram, Buffer, Collective, Error, Operand, Part, Report, Step, TaskRef};
use std::any::Any;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Once};

/// One of ggml's backends: a queue of work on a device.
pub struct Stream {
    npu: Arc<Npu>,
    schedules: Schedules,
    /// Whether work of this stream's is under way.
    busy: bool,
    /// In a tensor split, all its devices in the order in which they get their graphs. Otherwise empty.
    split: Vec<Arc<Npu>>,
    pipeline: Pipeline,
    /// For the values that pass between the regions of a program. It grows to fit.
    scratch: Option<Buffer>,
}

/// The name in the logs of the unit that computes a part.
fn engine(part: &Part) -> &'static str {
    if part.uses_hmx { "hmx" } else { "hvx" }
}

/// The nodes that have these numbers.
fn pick<'a>(nodes: &[Tensor<'a>], numbers: &[usize]) -> Vec<Tensor<'a>> {
    numbers.iter().map(|&number| nodes[number]).collect()
}

/// Renumbers a report's times so that each part is a task of its own. A step of a program is one task, and its parts are the
/// sets of its nodes that are timed together, of which a region has several.
///
/// The report's tasks are `steps`, and the new ones are numbered through the parts of all of them.
fn by_parts(report: &Report, steps: &[Step]) -> Report {
    let mut first_parts = Vec::new();
    let mut parts = 0;
    for step in steps {
        first_parts.push(parts);
        parts += step.parts().len();
    }
    let mut report = report.clone();
    for time in &mut report.tasks {
        time.task = first_parts[time.task] + time.part;
        time.part = 0;
    }
    report
}

impl Stream {
    /// An idle stream of work on a device. It is in no tensor split or pipeline until ggml makes it so.
    pub fn new(npu: Arc<Npu>) -> Self {
        Self {
            npu,
            schedules: Schedules::default(),
            busy: false,
            split: Vec::new(),
            pipeline: Pipeline::default(),
            scratch: None,
        }
    }

    /// Readies its device for more work, and gives it. A lost DSP is restarted, unless the stream's earlier work has a failure
    /// that has not been reported to ggml yet. That is then the error.
    pub fn start(&mut self) -> Result<Arc<Npu>> {
        if self.npu.session.is_lost() {
            self.synchronize()?;
            self.npu.revive()?;
        }
        self.busy = true;
        Ok(self.npu.clone())
    }

    /// The devices to wait for after handing over these nodes. Only a failure that is found by then fails this graph. One that
    /// is found later fails a later graph.
    fn awaited(&self, nodes: &[Tensor]) -> &[Arc<Npu>] {
        let own = std::slice::from_ref(&self.npu);

        // The devices of a tensor split get their graphs in turn, and must work at the same time. So the last waits for
        // them all, and only if the program is about to read a result.
        if let Some(last) = self.split.last() {
            let has_output = nodes.iter().any(|node| node.is_output());
            if has_output && Arc::ptr_eq(last, &self.npu) {
                return &self.split;
            }
            // A device that shares an NPU with another finishes before that one starts.
            return if self.npu.takes_turns { own } else { &[] };
        }

        // A pipeline runs on, until the program could see its work: in an output, or in host memory that may change. Outside
        // one, a device waits for itself.
        match self.pipeline.devices() {
            [] => own,
            devices if is_exposed(nodes) => devices,
            _ => &[],
        }
    }

    fn scratch_bytes(&self) -> usize {
        self.scratch.as_ref().map_or(0, Buffer::len)
    }

    /// Makes the scratch at least so large, if there is memory for that. Without it, a graph runs without regions.
    fn grow_scratch(&mut self, bytes: usize) {
        if self.scratch_bytes() < bytes {
            // The old one is freed first, to make room.
            self.scratch = None;
            self.scratch = self.npu.session.alloc(bytes).inspect_err(|error| log::debug!("{error}")).ok();
        }
    }

    /// Chooses the program to run, and binds it. The one with regions is chosen unless there is too little scratch memory for
    /// it, or one of its tasks has an operand that the DSP may not take as it is. Only without regions can the CPU take over
    /// such a task.
    ///
    /// `operands` are the places of the graph's values, in their order.
    fn bind<'a>(&'a self, compiled: &'a Compiled, operands: &[Operand<'a>]) -> Result<BoundProgram<'a>> {
        let program = &compiled.program;
        if self.scratch_bytes() >= program.scratch_bytes() {
            let bound = program.bind(operands, self.scratch.as_ref());
            if program.is_plain() || bound.tasks().iter().all(TaskRef::is_ready) {
                return Ok(bound);
            }
        }
        Ok(compiled.plain(&self.npu)?.bind(operands, None))
    }

    /// Has the DSP run a program, and the CPU each task of it that is *unfit*: one that the DSP would get wrong, because a
    /// result overlaps another operand, or the weights have a scale that tiles cannot hold.
    ///
    /// `nodes` are those that it was compiled from. If graphs are only to be compiled, it keeps the program's text and runs
    /// nothing.
    fn run(&self, nodes: &[Tensor], compiled: &Compiled) -> Result<()> {
        static WARNING: Once = Once::new();
        if let Some(kept) = &mut *self.npu.programs() {
            kept.push(compiled.program.to_string());
            return Ok(());
        }
        let locations = compiled.locate(nodes)?;
        let operands = Vec::from_iter(locations.iter().map(Location::operand));
        let bound = self.bind(compiled, &operands)?;
        let program = bound.program();
        let tasks = bound.tasks();
        self.announce(nodes, program.steps());

        // The DSP is sent all that is left, up to the first task that is unfit. The CPU computes that, and the loop goes on.
        let mut steps = program.steps();
        let mut tasks = &tasks[..];
        while !steps.is_empty() {
            let Err(error) = self.run_on_dsp(nodes, steps, tasks) else { break };
            // `task` counts from the first of those that were just sent.
            let Some(&Error::Unfit { task, .. }) = error.downcast_ref() else { return Err(error) };
            WARNING.call_once(|| log::warn!("the CPU takes {error}"));
            // With regions, values are not where the CPU would look for them. Without, a task has one part, which lists its
            // fused nodes and those of them whose results are stored.
            let part = match steps[task].parts() {
                [part] if program.is_plain() => part,
                _ => return Err(error),
            };
            // SAFETY: (1) they are nodes of this graph, and (2) an access to a buffer waits for the DSP.
            unsafe { ggml_backend::compute_on_cpu(&pick(nodes, &part.nodes), &pick(nodes, &part.stored)) }
                .map_err(|cause| format!("{error}; {cause}"))?;
            steps = &steps[task + 1..];
            tasks = &tasks[task + 1..];
        }
        Ok(())
    }

    /// Counts the fused nodes of some `steps` that are about to run, and logs each node if that is asked for. It is done once for
    /// a program, though steps after an unfit task are sent again.
    fn announce(&self, nodes: &[Tensor], steps: &[Step]) {
        let npu = &self.npu;
        let parts = || steps.iter().flat_map(Step::parts);
        for part in parts().filter(|_| npu.settings.verbose) {
            part.nodes.iter().for_each(|&node| verbose::op(&npu.name, "execute-op", nodes[node], engine(part)));
        }
        // All of a part's nodes but one count as fused.
        npu.count(|totals| totals.fused_nodes += parts().map(|part| part.nodes.len() as u64 - 1).sum::<u64>());
    }

    /// Sends the tasks of some steps, and waits for the [devices that it should](Self::awaited).
    ///
    /// These are a program's steps, and `tasks` has one for each. A step has parts, each of which is some nodes that are
    /// computed as one, given by their indices in `nodes`. If several devices fail, the error is the one that the others follow
    /// from.
    fn run_on_dsp(&self, nodes: &[Tensor], steps: &[Step], tasks: &[TaskRef]) -> Result<()> {
        let npu = &self.npu;

        // There is a report if this device has been waited for, as it always is for a profile.
        let awaited = self.awaited(nodes);
        if npu.is_profiled {
            // An all-reduce before this graph has a report of its own.
            npu.record(&npu.session.wait()?);
        }
        let outcome = if npu.is_profiled || !awaited.is_empty() {
            npu.session.run_borrowed(tasks).map(Some)
        } else {
            npu.session.submit_borrowed(tasks).map(|()| None)
        };
        if let Ok(Some(report)) = &outcome {
            if npu.is_profiled {
                self.profile(nodes, steps, report);
            }
            npu.record(report);
        }

        // Wait for the other devices of the tensor split or the pipeline. After a failure that is all of them, so that no work
        // is left under way, and no failure unreported.
        let partners = if self.split.is_empty() { self.pipeline.devices() } else { &self.split };
        let still_awaited = match &outcome {
            Ok(Some(_)) if partners.is_empty() => &[],
            Ok(_) => awaited,
            Err(_) if partners.is_empty() => std::slice::from_ref(npu),
            Err(_) => partners,
        };
        let mut failures = Vec::new();
        for npu in still_awaited {
            match npu.session.wait() {
                Ok(report) => npu.record(&report),
                Err(failure) => failures.push(failure),
            }
        }
        failures.extend(outcome.err());
        Error::root(failures).map_or(Ok(()), |error| Err(error.into()))
    }

    /// Logs the times of some steps, with an entry for each set of fused nodes. After `Htp::keep_profiles` it keeps them
    /// instead.
    fn profile(&self, nodes: &[Tensor], steps: &[Step], report: &Report) {
        let describe = |part: &Part| verbose::task(&pick(nodes, &part.nodes), engine(part));
        let tasks = steps.iter().flat_map(Step::parts).map(describe).collect();
        let profile = Profile { device: self.npu.name.clone(), report: by_parts(report, steps), tasks };
        match &mut *self.npu.profiles() {
            Some(kept) => kept.push(profile),
            None => verbose::profile(&profile),
        }
    }
}

impl Backend for Stream {
    /// Computes a graph by its schedule, which is compiled unless it is kept already: programs on the DSP, and between them any
    /// declined nodes on the CPU. In a tensor split or a pipeline, the DSP may still be at work afterwards.
    fn compute(&mut self, graph: Graph) -> Result<()> {
        let nodes: Vec<_> = graph.nodes().collect();
        if nodes.is_empty() {
            return Ok(());
        }
        let npu = self.start()?;
        self.schedules.update(&npu, graph, &nodes)?;
        // If there is no memory for the scratch, the programs that need it run without their regions.
        self.grow_scratch(self.schedules.of(&nodes).iter().map(Piece::scratch_bytes).max().unwrap_or(0));
        for piece in self.schedules.of(&nodes) {
            match *piece {
                Piece::Dsp { nodes: ref range, ref compiled } => self.run(&nodes[range.clone()], compiled)?,
                // The first list is of the nodes to compute, and the second of those whose results are written back.
                // SAFETY: (1) it is a node of this graph, and (2) an access to a buffer waits for the DSP.
                Piece::Cpu(at) => unsafe { ggml_backend::compute_on_cpu(&[nodes[at]], &[nodes[at]]) }?,
                // ggml's scheduler has copied a view of a tensor that a node has since changed in place. Copy it again.
                Piece::Refresh(StaleCopy { reader, source, view }) => {
                    let pair = graph.views().nth(view).zip(nodes[reader].src(source));
                    let (original, copy) = pair.ok_or("the graph's views have changed")?;
                    // SAFETY: (1) both are tensors of this graph, and (2) an access to a buffer waits for the DSP.
                    unsafe { ggml_backend::copy_tensor(original, copy) }?;
                }
            }
        }
        Ok(())
    }

    fn synchronize(&mut self) -> Result<()> {
        if std::mem::take(&mut self.busy) {
            self.npu.record(&self.npu.session.wait()?);
        }
        Ok(())
    }

    fn record(&mut self, event: &mut dyn Event) -> Result<()> {
        let event: &mut Recorded = (event as &mut dyn Any).downcast_mut().ok_or("the event is another device's")?;
        self.pipeline.add(&self.npu);
        self.npu.is_pipelined.store(true, Relaxed);
        event.0 = Some((self.npu.clone(), self.npu.session.mark()));
        Ok(())
    }

    fn follow(&mut self, event: &mut dyn Event) -> Result<()> {
        // A session's work is in order anyway.
        let recorded = (event as &dyn Any).downcast_ref::<Recorded>().and_then(|event| event.0.as_ref());
        if recorded.is_some_and(|(npu, _)| Arc::ptr_eq(npu, &self.npu)) { Ok(()) } else { event.wait() }
    }

    /// Starts to copy `from`, on the stream `source`, to `to` on this one. With `false` it has not, and ggml makes the copy.
    ///
    /// The NPUs copy only for a source that is one of our streams, is in a pipeline, and has its NPUs to itself.
    fn copy_from(&mut self, source: &mut dyn Backend, from: Tensor, to: Tensor) -> Result<bool> {
        // Outside a pipeline the source has finished, and the host's copy is the quicker.
        let source = (source as &mut dyn Any).downcast_mut::<Self>();
        let Some(source) = source.filter(|source| !source.pipeline.devices().is_empty() && !source.npu.takes_turns)
        else {
            return Ok(false);
        };
        let npus = [source.start()?, self.start()?];
        self.pipeline.copy(&source.pipeline, [(&npus[0], from), (&npus[1], to)])
    }

    /// Makes this stream and the `others` a tensor split, in that order, and gives what adds up their results on the NPUs.
    ///
    /// It gives `None` if one is not our stream, if the all-reduce is turned off, or if they are too many. ggml then does the
    /// sums.
    fn join(&mut self, others: &mut [&mut dyn Backend]) -> Option<Box<dyn Communicator>> {
        let others = others.iter_mut().map(|other| (*other as &mut dyn Any).downcast_mut::<Self>());
        let streams: Vec<_> = [Some(self)].into_iter().chain(others).collect::<Option<_>>()?;

        // Every stream learns of the split, even if ggml is left to do the sums.
        let split: Vec<_> = streams.iter().map(|stream| stream.npu.clone()).collect();
        streams.into_iter().for_each(|stream| stream.split = split.clone());
        // All devices share their settings.
        (split[0].settings.all_reduce && split.len() <= Collective::MAX_SESSIONS)
            .then(|| Box::new(Reducer::default()) as _)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if let Err(error) = self.synchronize() {
            log::error!("{error}");
        }
    }
}

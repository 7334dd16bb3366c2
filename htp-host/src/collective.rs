//! Work that several sessions do together.

use crate::batch::Batch;
use crate::link::{Board, Link};
use crate::{DataType, Device, Error, Op, Operand, Session, TaskRef, Tensor};
use fastrpc_idl::batch::MAX_OP_TENSORS;
use std::sync::Arc;

/// One session's part in an all-reduce.
#[derive(Clone, Copy)]
pub struct Term<'a> {
    /// The session that computed it.
    pub session: &'a Session,
    /// A row of F32 in one of that session's buffers.
    pub place: Operand<'a>,
    /// If not set, the row counts as zeros whatever it holds.
    pub counts: bool,
}

/// Sessions that add up their results, or hand them to each other, on their NPUs, with no copy by the host.
#[derive(Default)]
pub struct Collective {
    board: Option<Board>,
}

impl Collective {
    /// Most sessions that can take part.
    pub const MAX_SESSIONS: usize = MAX_OP_TENSORS;

    /// Replaces each term, a row of so many `elements` of F32, by the sum of all. They get the same bits. A term whose `counts`
    /// is not set adds nothing, but gets the sum too.
    ///
    /// It follows what each session was given before, and returns early as [`Session::submit`] does. Each session must
    /// be in a DSP process of its own.
    pub fn all_reduce(&mut self, terms: &[Term], elements: usize) -> Result<(), Error> {
        if !(1..=Self::MAX_SESSIONS).contains(&terms.len()) {
            return Err(Error::Invalid(format!("an all-reduce takes 1 to {} terms", Self::MAX_SESSIONS)));
        }
        let (links, device) = members(terms.iter().map(|term| (term.session, term.place)))?;
        let counted: Vec<_> = terms.iter().map(|term| term.counts).collect();
        let plan = device.plan_total(&counted, elements);
        let plan = plan.map_err(|refusal| Error::Invalid(format!("an all-reduce cannot run: {refusal}")))?;
        self.submit(
            &links,
            TaskRef { plan: &plan, inputs: &[], outputs: &Vec::from_iter(terms.iter().map(|term| term.place)) },
        )
    }

    /// Copies so many bytes from the first of `ends` to the second. Each is a session with a flat place in one of its buffers.
    /// It follows their work, and returns, as an all-reduce does.
    pub fn copy(&mut self, ends @ [(_, from), (_, to)]: [(&Session, Operand); 2], bytes: usize) -> Result<(), Error> {
        let (links, device) = members(ends.into_iter())?;
        let x = Tensor::contiguous(DataType::I8, [bytes, 1, 1, 1]);
        let plan = device.plan(&Op::Copy { x }, &x);
        let plan = plan.map_err(|refusal| Error::Invalid(format!("a copy between sessions cannot run: {refusal}")))?;
        if bytes == 0 { Ok(()) } else { self.submit(&links, TaskRef { plan: &plan, inputs: &[from], outputs: &[to] }) }
    }

    /// Shares a task that needs no scratch among some processes, once all have done their earlier work.
    fn submit(&mut self, links: &[Arc<Link>], task: TaskRef) -> Result<(), Error> {
        let mut operands = Vec::new();
        // `members` has checked whose buffers they are.
        task.locate(|_| true, &mut operands)?;
        let mut batch = Batch::new(links, Some(Board::of(&mut self.board, links)?), std::slice::from_ref(&task));
        // It is the batch's only task, and so has the number 0.
        batch.wait_for_all(0)?;
        task.plan.groups().try_for_each(|group| batch.push(0, group, &operands, None))?;
        batch.send()
    }
}

/// Gathers the links of sessions that are to share a task, and a `Device` to plan it for. `parts` has each session with its
/// operand of that task.
///
/// It fails if an operand is not flat in its session's buffer, or if two sessions share a process. There must be at least one
/// session.
fn members<'a>(parts: impl Iterator<Item = (&'a Session, Operand<'a>)>) -> Result<(Vec<Arc<Link>>, Device), Error> {
    // All run one plan, which may count only on the least that any of them has.
    let mut links = Vec::new();
    let mut least = None::<Device>;
    for (session, place) in parts {
        if !place.buffer.belongs_to(&session.team) || place.tiled.is_some() {
            return Err(Error::Invalid("an operand of a collective is not flat in its session's buffer".into()));
        }
        links.extend(session.team.links()?);
        let least = least.get_or_insert(*session.device());
        least.hvx_threads = least.hvx_threads.min(session.device().hvx_threads);
        least.vtcm_bytes = least.vtcm_bytes.min(session.device().vtcm_bytes);
    }

    let mut device = Device { npus: links.len() as u32, ..least.expect("a collective has a session") };
    for (index, link) in links.iter().enumerate() {
        if links[..index].iter().any(|other| other.shares_process(link)) {
            return Err(Error::Invalid("two sessions of a collective are in one DSP process".into()));
        }
        // Two processes on one NPU could each hold some vector units and wait for the rest. With one thread each, they cannot.
        if links[..index].iter().any(|other| other.npu() == link.npu()) {
            device.hvx_threads = 1;
        }
    }
    Ok((links, device))
}

//! Work that several sessions do together.

use crate::batch::Batch;
use crate::link::Board;
use crate::{Device, Error, Operand, Session, Task};
use fastrpc_idl::batch::MAX_OP_TENSORS;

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

/// Sessions that add up their results on their NPUs, with no copy by the host.
#[derive(Default)]
pub struct Group {
    board: Option<Board>,
}

impl Group {
    /// Most sessions in a group.
    pub const MAX_SESSIONS: usize = MAX_OP_TENSORS;

    /// Replaces each term, a row of `elements`, by the sum of all. They get the same bits.
    ///
    /// It follows what each session was given before, and returns early as [`Session::submit`] does. Each session must
    /// be in a DSP process of its own.
    pub fn all_reduce(&mut self, terms: &[Term], elements: usize) -> Result<(), Error> {
        if !(1..=Self::MAX_SESSIONS).contains(&terms.len()) {
            return Err(Error::Invalid(format!("an all-reduce takes 1 to {} terms", Self::MAX_SESSIONS)));
        }
        let (mut links, mut device) = (Vec::new(), *terms[0].session.device());
        for Term { session, place, .. } in terms {
            if !place.buffer.belongs_to(&session.team) || place.tiled.is_some() {
                return Err(Error::Invalid("a term of an all-reduce is not flat in its session's buffer".into()));
            }
            links.extend(session.team.links()?);
            device.hvx_threads = device.hvx_threads.min(session.device().hvx_threads);
            device.vtcm_bytes = device.vtcm_bytes.min(session.device().vtcm_bytes);
        }
        for (index, link) in links.iter().enumerate() {
            if links[..index].iter().any(|other| other.shares_process(link)) {
                return Err(Error::Invalid("two sessions of an all-reduce are in one DSP process".into()));
            }
            // Two processes on one NPU could each hold some vector units and wait for the rest.
            if links[..index].iter().any(|other| other.npu() == link.npu()) {
                device.hvx_threads = 1;
            }
        }
        let counted: Vec<_> = terms.iter().map(|term| term.counts).collect();
        let plan = Device { npus: links.len() as u32, ..device }.plan_total(&counted, elements);
        let plan = plan.map_err(|refusal| Error::Invalid(format!("an all-reduce cannot run: {refusal}")))?;
        let task = Task { plan: &plan, inputs: Vec::new(), outputs: terms.iter().map(|term| term.place).collect() };
        task.validate(|_| true)?;
        let mut batch = Batch::new(&links, Some(Board::of(&mut self.board, &links)?), std::slice::from_ref(&task));
        batch.wait_for_all(0)?;
        plan.groups().try_for_each(|group| batch.push(0, group, &[], None))?;
        batch.send()
    }
}

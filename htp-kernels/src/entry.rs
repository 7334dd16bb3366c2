//! The FastRPC entry point: unpacks each call and packs its answer.

use crate::failure::catch;
use crate::os::heap::Owned;
use crate::os::lock::Lock;
use crate::session::Session;
use fastrpc_idl::PROTOCOL_VERSION;
use fastrpc_idl::batch::Request;
use fastrpc_idl::methods::{Identify, Identity, MAGIC, Method, Start, Started, Stop, Stopped};
use hexagon_sdk_sys::error::{AEE_EBADPARM, AEE_EFAILED, AEE_EITEMBUSY, AEE_ENOMEMORY, AEE_EUNSUPPORTED, on_dsp};
use hexagon_sdk_sys::{RemoteArg, Scalars};

/// What a handle points to. It has a lock because the host closes a handle in the middle of a call that it has given up
/// on.
type State = Lock<Option<Session>>;

/// Serves one remote call. Gives 0, or an error code in the DSP's range. FastRPC finds it by its name. `scalars` packs
/// the method's number and the counts of its arguments. `guarded` turns a panic into an error code, and `close` uses it
/// too, inside its lock.
///
/// # Safety
/// 1. `args` must hold the arguments that `scalars` announces.
/// 2. `handle` must come from the open call.
/// 3. No call on that handle may begin after its close has.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn htp_iface_skel_handle_invoke(handle: u64, scalars: u32, args: *mut RemoteArg) -> i32 {
    let scalars = Scalars::from_bits(scalars);
    // SAFETY: by 1, the arguments are there; open and close carry the handle in one of them. By 2 and 3, the handle is
    // a live `State`, which nothing uses after `close`.
    let outcome = unsafe {
        match scalars {
            // The handle to fill in comes after the URI's length and the URI.
            Scalars::OPEN => guarded(|| open(&mut *args.add(2))),
            Scalars::CLOSE => close((*args).handle as usize as *mut State),
            _ => match (handle as usize as *const State).as_ref() {
                Some(state) => state.with(|session| guarded(|| invoke(session, scalars, args))),
                None => Err(AEE_EBADPARM),
            },
        }
    };
    outcome.err().map_or(0, on_dsp)
}

/// Turns a panic into a code. It goes inside the lock, which a panic would leave held.
fn guarded(call: impl FnOnce() -> Result<(), i32>) -> Result<(), i32> {
    catch(call).unwrap_or(Err(AEE_EFAILED))
}

fn open(handle: &mut RemoteArg) -> Result<(), i32> {
    handle.handle = Owned::new(State::new(None)).ok_or(AEE_ENOMEMORY)?.into_raw() as usize as u64;
    Ok(())
}

/// Waits for a call that is under way, and stops the session.
///
/// # Safety
/// 1. `state` must be null, or come from [`open`].
/// 2. It must not be used again.
unsafe fn close(state: *mut State) -> Result<(), i32> {
    // SAFETY: 1 and 2 are this function's own, as `open` uses `into_raw`.
    let state = unsafe { Owned::from_raw(state) }.ok_or(AEE_EBADPARM)?;
    state.with(|session| guarded(|| stop(session).map(drop)))
}

/// Runs the method that `scalars` names.
///
/// # Safety
/// 1. `args` must hold the arguments that `scalars` announces.
unsafe fn invoke(session: &mut Option<Session>, scalars: Scalars, args: *mut RemoteArg) -> Result<(), i32> {
    // SAFETY: 1 is this function's own.
    unsafe {
        match scalars.method {
            Identify::ID => serve(scalars, args, |Identify {}| {
                Ok(Identity { magic: MAGIC, protocol: PROTOCOL_VERSION, arch: crate::CHIP.version })
            }),
            Start::ID => serve(scalars, args, |request| start(session, &request)),
            Stop::ID => serve(scalars, args, |Stop {}| stop(session)),
            Request::ID => serve(scalars, args, |request| session.as_mut().ok_or(AEE_EBADPARM)?.run(&request)),
            _ => Err(AEE_EUNSUPPORTED),
        }
    }
}

/// Starts a session. The same request over again gets the same answer, so a call that was interrupted can be repeated.
///
/// A stage of the start that fails is named in the answer, since a failed call would return no outputs.
fn start(session: &mut Option<Session>, request: &Start) -> Result<Started, i32> {
    if let Some(running) = session {
        let is_repeat = bytemuck::bytes_of(&running.request) == bytemuck::bytes_of(request);
        return if is_repeat { Ok(running.started) } else { Err(AEE_EITEMBUSY) };
    }
    Ok(match Session::start(request) {
        Ok(new) => session.insert(new).started,
        Err((step, code)) => Started { failed_step: step as u32, failed_code: code as u32, ..Started::default() },
    })
}

fn stop(session: &mut Option<Session>) -> Result<Stopped, i32> {
    *session = None;
    Ok(Stopped {})
}

/// Checks a call's buffers against its method, and runs `method` on them.
///
/// # Safety
/// 1. `args` must hold the arguments that `scalars` announces.
unsafe fn serve<M: Method>(
    scalars: Scalars,
    args: *mut RemoteArg,
    method: impl FnOnce(M) -> Result<M::Output, i32>,
) -> Result<(), i32> {
    // A method has one buffer each way, or none where its struct is empty.
    let in_bufs = u8::from(size_of::<M>() > 0);
    let out_bufs = u8::from(size_of::<M::Output>() > 0);
    if scalars != (Scalars { method: M::ID, in_bufs, out_bufs, ..Scalars::default() }) {
        return Err(AEE_EBADPARM);
    }
    let buffer = |index: u8, bytes: usize| match bytes {
        0 => Ok(core::ptr::dangling_mut()),
        _ => {
            // SAFETY: the counts show that this argument is there, and is a buffer.
            let buffer = unsafe { (*args.add(index.into())).buf };
            if buffer.len >= bytes { Ok(buffer.ptr) } else { Err(AEE_EBADPARM) }
        }
    };
    let input = buffer(0, size_of::<M>())?;
    // The output's argument follows that of any input.
    let output = buffer(in_bufs, size_of::<M::Output>())?;
    // SAFETY: both buffers are long enough, and any bytes are a valid `M`.
    unsafe { output.cast::<M::Output>().write_unaligned(method(input.cast::<M>().read_unaligned())?) };
    Ok(())
}

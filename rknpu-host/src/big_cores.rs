//! Finds the big cores of a chip that also has little ones. A pass ends with its slowest thread, so one on a little core
//! would hold up the NPU.

/// Takes pairs of a core's number and its capacity. Gives the numbers of the cores that are within a quarter of the best,
/// or none if all are.
#[cfg_attr(not(unix), allow(dead_code, reason = "only Linux tells capacities"))]
fn big_among(capacities: &[(usize, u32)]) -> Vec<usize> {
    let best = capacities.iter().map(|&(_, capacity)| capacity).max().unwrap_or(0);
    // Cores of one kind differ a little in their top clock.
    let big = capacities.iter().filter(|&&(_, capacity)| capacity >= best - best / 4);
    Some(Vec::from_iter(big.map(|&(core, _)| core))).filter(|big| big.len() < capacities.len()).unwrap_or_default()
}

/// The numbers of the big CPU cores among those that this thread may use. There are none if all are about as fast, or the
/// kernel does not tell their capacities.
#[cfg(unix)]
pub fn find() -> Vec<usize> {
    // SAFETY: zeros are an empty set, and the call gets its size.
    let allowed = unsafe {
        let mut allowed: libc::cpu_set_t = std::mem::zeroed();
        libc::sched_getaffinity(0, size_of_val(&allowed), &mut allowed);
        allowed
    };
    let capacity = |core: usize| {
        let text = std::fs::read_to_string(format!("/sys/devices/system/cpu/cpu{core}/cpu_capacity")).ok()?;
        Some((core, text.trim().parse().ok()?))
    };
    // SAFETY: each number is within the set.
    let cores = (0..8 * size_of_val(&allowed)).filter(|&core| unsafe { libc::CPU_ISSET(core, &allowed) });
    big_among(&cores.map(capacity).collect::<Option<Vec<_>>>().unwrap_or_default())
}

/// Keeps this thread to some cores from [`find`]. An empty list changes nothing, and a refusal is only logged.
#[cfg(unix)]
pub fn keep_to(cores: &[usize]) {
    // SAFETY: zeros are an empty set, each number has come from such a set, and the call gets its size.
    let is_refused = !cores.is_empty()
        && unsafe {
            let mut set: libc::cpu_set_t = std::mem::zeroed();
            cores.iter().for_each(|&core| libc::CPU_SET(core, &mut set));
            libc::sched_setaffinity(0, size_of_val(&set), &set) != 0
        };
    if is_refused {
        log::info!("a thread cannot be kept to the cores {cores:?}: {}", std::io::Error::last_os_error());
    }
}

#[cfg(not(unix))]
pub fn find() -> Vec<usize> {
    Vec::new()
}

#[cfg(not(unix))]
pub fn keep_to(_: &[usize]) {}

#[cfg(test)]
mod tests {
    use super::big_among;

    #[test]
    fn little_cores_are_left_out_and_a_choice_of_the_user_is_kept() {
        let rk3588 = Vec::from_iter([405, 405, 405, 405, 1024, 1024, 1002, 1002].into_iter().enumerate());
        assert_eq!(big_among(&rk3588), [4, 5, 6, 7]);
        assert_eq!(big_among(&rk3588[2..5]), [4]);
        for alike in [&rk3588[..4], &rk3588[4..], &[]] {
            assert_eq!(big_among(alike), [0; 0]);
        }
    }

    #[cfg(unix)]
    #[test]
    fn a_thread_stays_where_it_is_put() {
        let kept = std::thread::spawn(|| {
            // SAFETY: it only asks.
            super::keep_to(&[unsafe { libc::sched_getcpu() } as usize]);
            std::thread::available_parallelism().unwrap().get()
        });
        assert_eq!(kept.join().unwrap(), 1);
    }
}

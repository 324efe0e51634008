//! Finds how much memory the host can give, taking a container's limit into account.

#![expect(unsafe_code, reason = "calls the C library")]

use std::fs;
use std::mem::MaybeUninit;

/// Where a container finds its limit, in either version of control groups. Without one, they hold no number or a huge one.
const CONTAINER_LIMITS: [&str; 2] = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"];

/// Linux grants far more than it has, and kills the process that touches it, so Ferrox must refuse first.
pub(super) fn capacity() -> usize {
    let mut system = MaybeUninit::<libc::sysinfo>::uninit();
    // SAFETY: the call fills the struct, which is read only if it succeeded.
    let system = unsafe { (libc::sysinfo(system.as_mut_ptr()) == 0).then(|| system.assume_init()) };
    let Some(libc::sysinfo { totalram, totalswap, mem_unit, .. }) = system else { return isize::MAX as usize };
    let [memory, swap] = [totalram, totalswap].map(|units| units as usize * mem_unit as usize);
    let limits = CONTAINER_LIMITS.iter().filter_map(|path| fs::read_to_string(path).ok()?.trim().parse().ok());
    limits.fold(memory, usize::min) + swap
}

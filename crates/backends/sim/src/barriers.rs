//! Barrier objects, and the checks that no arrival, copy or wait could belong to another phase in another interleaving.
//!
//! A copy's bytes are counted as soon as it starts. What it writes is still a race until its phase has been awaited.

use crate::causality::{Causality, Release, VectorClock};
use crate::{Cause, Fault};

pub(crate) struct Barrier {
    /// Its number in the cluster.
    index: usize,
    arrivals: u32,
    /// How many phases have ended, which is also the number of the current one.
    pub phases: u32,
    missing_arrivals: u32,
    /// Negative while copies are ahead of the arrival that expects them.
    missing_bytes: i64,
    /// What all arrivals have told it, and what those of the phases that have ended did.
    gathered: VectorClock,
    released: VectorClock,
    /// The warps that have waited for the latest phase to end, each with the time at which it did.
    waits: Vec<(usize, u32)>,
    /// How many phases must end for all its copies to have landed.
    phases_with_copies: u32,
}

/// What one statement brings to a phase.
#[derive(Clone, Copy)]
pub(crate) struct Signal {
    pub arrivals: u32,
    /// The bytes that it expects, or minus those that it copies.
    pub bytes: i64,
    pub release: Release,
}

impl Barrier {
    pub fn new(index: usize, arrivals: u32, causality: &Causality) -> Self {
        Self {
            index,
            arrivals,
            phases: 0,
            missing_arrivals: arrivals,
            missing_bytes: 0,
            gathered: causality.empty_clock(),
            released: causality.empty_clock(),
            waits: Vec::new(),
            phases_with_copies: 0,
        }
    }

    /// Returns whether that ends the phase.
    pub fn signal(&mut self, warp: usize, signal: Signal, causality: &mut Causality) -> Result<bool, Fault> {
        let (phase, excess) = (self.phases, if signal.arrivals == 0 { "bytes" } else { "arrivals" });
        if causality.known_phases(warp, self.index) < phase {
            let complaint = format!(
                "may get too many {excess} in phase {}: nothing makes these wait until that has ended",
                phase - 1
            );
            return Err(self.fault(causality, &complaint));
        }
        let Some(missing_arrivals) = self.missing_arrivals.checked_sub(signal.arrivals) else {
            return Err(self.fault(causality, &format!("gets too many arrivals in phase {phase}")));
        };
        (self.missing_arrivals, self.missing_bytes) = (missing_arrivals, self.missing_bytes + signal.bytes);
        if missing_arrivals == 0 && self.missing_bytes < 0 {
            let complaint = format!("gets too many bytes in phase {phase}, by {}", -self.missing_bytes);
            return Err(self.fault(causality, &complaint));
        }
        if signal.bytes < 0 {
            self.phases_with_copies = phase + 1;
        }
        causality.release(warp, signal.release, &mut self.gathered);
        if missing_arrivals > 0 || self.missing_bytes > 0 {
            return Ok(false);
        }
        let late = self.waits.iter().find(|&&(waiter, time)| !Causality::follows(&self.gathered, waiter, time));
        if let Some(&(waiter, _)) = late {
            return Err(self.missed(waiter, phase, causality));
        }
        self.waits.clear();
        self.released.clone_from(&self.gathered);
        (self.phases, self.missing_arrivals) = (phase + 1, self.arrivals);
        Ok(true)
    }

    /// Returns whether the wait is over. If not, the end of the current phase will [admit](Self::admit) the warp.
    pub fn wait(&mut self, warp: usize, parity: u32, causality: &mut Causality) -> Result<bool, Fault> {
        // For all that the warp knows, no more phases have ended than these. So it is the first with that parity from
        // there that can let it pass.
        let known = causality.known_phases(warp, self.index);
        let awaited = known + u32::from(known % 2 == parity);
        if awaited < self.phases {
            return Err(self.missed(warp, awaited, causality));
        }
        if awaited == self.phases {
            self.admit(warp, causality);
        }
        Ok(awaited == self.phases)
    }

    pub fn admit(&mut self, warp: usize, causality: &mut Causality) {
        self.waits.push((warp, causality.acquire(warp, self.index, self.phases, &self.released)));
    }

    pub fn check_end(&self, causality: &Causality) -> Result<(), Fault> {
        if causality.is_awaited(self.index, self.phases_with_copies) {
            return Ok(());
        }
        let phase = self.phases_with_copies - 1;
        Err(self.fault(causality, &format!("has copies in flight when its block ends: no warp awaits phase {phase}")))
    }

    /// Says what the current phase is waiting for.
    pub fn describe(&self, causality: &Causality) -> String {
        let Self { phases, missing_arrivals, arrivals, missing_bytes, .. } = self;
        let bytes = match missing_bytes {
            0 => String::new(),
            1.. => format!(" and {missing_bytes} bytes"),
            _ => format!(" and has {} bytes that none expects yet", -missing_bytes),
        };
        let name = causality.barrier_name(self.index);
        format!("phase {phases} of {name}, which lacks {missing_arrivals} of {arrivals} arrivals{bytes}")
    }

    fn missed(&self, waiter: usize, phase: u32, causality: &Causality) -> Fault {
        let waiter = causality.warp_name(waiter);
        self.fault(
            causality,
            &format!("may end phase {phase} before or after a wait of {waiter}, which can miss a phase"),
        )
    }

    fn fault(&self, causality: &Causality, complaint: &str) -> Fault {
        Fault::new(Cause::Race, format!("{} {complaint}", causality.barrier_name(self.index)))
    }
}

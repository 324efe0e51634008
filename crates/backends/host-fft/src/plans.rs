//! Plans, which take longer to make than to run, kept from call to call.

use std::any::{Any, TypeId};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use realfft::{ComplexToReal, RealFftPlanner, RealToComplex};
use rustfft::{Fft, FftDirection, FftNum, FftPlanner};

/// Plans are forgotten when their tables hold more than this in all.
const MOST_BYTES: usize = 128 << 20;
/// rustfft has butterflies for the primes up to this one on every processor. A length with a greater prime factor
/// becomes a convolution, by Rader's algorithm or by Bluestein's, which pads it to between two and three times.
const GREATEST_BUTTERFLY: usize = 7;
/// The tables and the scratch space of a plan, as multiples of its length: with butterflies alone, and otherwise. They
/// are the most that rustfft 6.4 was seen to take, rounded up.
const TABLE_LENGTHS: [usize; 2] = [2, 10];
const SCRATCH_LENGTHS: [usize; 2] = [1, 6];

/// A plan's type, its length and whether it is an inverse.
type Key = (TypeId, usize, bool);

static PLANS: Mutex<BTreeMap<Key, Box<dyn Any + Send>>> = Mutex::new(BTreeMap::new());
/// Changes only under the lock of `PLANS`.
static KEPT_BYTES: AtomicUsize = AtomicUsize::new(0);

/// At least what the plans that are kept between transforms hold.
pub fn kept_plan_bytes() -> usize {
    KEPT_BYTES.load(Relaxed)
}

pub fn forget_plans() {
    let mut plans = PLANS.lock();
    plans.clear();
    KEPT_BYTES.store(0, Relaxed);
}

/// The most complex numbers that a plan holds.
pub fn table_points(length: usize) -> usize {
    length * TABLE_LENGTHS[usize::from(needs_convolution(length))]
}

/// The most complex numbers that a plan asks for while it runs.
pub fn scratch_points(length: usize) -> usize {
    length * SCRATCH_LENGTHS[usize::from(needs_convolution(length))]
}

fn needs_convolution(mut length: usize) -> bool {
    for factor in 2..=GREATEST_BUTTERFLY {
        while length > 1 && length.is_multiple_of(factor) {
            length /= factor;
        }
    }
    length > 1
}

pub fn complex<T: FftNum>(length: usize, direction: FftDirection) -> Arc<dyn Fft<T>> {
    kept::<T, _>(length, direction == FftDirection::Inverse, || FftPlanner::new().plan_fft(length, direction))
}

pub fn from_real<T: FftNum>(length: usize) -> Arc<dyn RealToComplex<T>> {
    kept::<T, _>(length, false, || RealFftPlanner::new().plan_fft_forward(length))
}

pub fn to_real<T: FftNum>(length: usize) -> Arc<dyn ComplexToReal<T>> {
    kept::<T, _>(length, true, || RealFftPlanner::new().plan_fft_inverse(length))
}

/// Each plan has a new planner. An old one builds on its earlier plans, so the bits would depend on those.
fn kept<T, P: Any + Clone + Send>(length: usize, inverse: bool, make: impl FnOnce() -> P) -> P {
    let key = (TypeId::of::<P>(), length, inverse);
    if let Some(plan) = PLANS.lock().get(&key).and_then(|plan| plan.downcast_ref::<P>()) {
        return plan.clone();
    }
    if kept_plan_bytes() > MOST_BYTES {
        forget_plans();
    }
    let plan = make();
    let mut plans = PLANS.lock();
    if plans.insert(key, Box::new(plan.clone())).is_none() {
        KEPT_BYTES.fetch_add(table_points(length) * 2 * size_of::<T>(), Relaxed);
    }
    plan
}

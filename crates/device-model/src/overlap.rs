//! How the cost models combine the lower bounds of a kernel.

/// The time of work that has these lower bounds. They never overlap perfectly, so the `exposed` share of the lesser ones
/// is paid too.
pub fn overlapped(bounds: &[f64], exposed: f64) -> f64 {
    let greatest = bounds.iter().copied().fold(0.0, f64::max);
    greatest + exposed * (bounds.iter().sum::<f64>() - greatest)
}

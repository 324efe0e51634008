//! Sequentialises a parallel copy: it orders copies that must behave as if they all happened at once.

use itertools::Itertools;

use super::buffers::{BufferId, Buffers};

/// A source and another buffer, its destination.
pub type Move = (BufferId, BufferId);

/// The destinations are distinct. Cycles are broken through temporaries.
pub fn sequence(mut moves: Vec<Move>, buffers: &mut Buffers) -> Vec<Move> {
    let mut ordered = Vec::new();
    while !moves.is_empty() {
        let reads = moves.iter().counts_by(|&(source, _)| source);
        let before = ordered.len();
        ordered.extend(moves.extract_if(.., |(_, destination)| !reads.contains_key(destination)));
        if ordered.len() == before {
            let (source, _) = &mut moves[0];
            let spare = buffers.temporary_in(buffers.space(*source), buffers.bytes(*source));
            ordered.push((std::mem::replace(source, spare), spare));
        }
    }
    ordered
}

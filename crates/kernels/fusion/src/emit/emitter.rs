//! The state that every kind of kernel shares: the code so far, and the register of each element that it has computed.

use std::mem::{replace, take};

use ferrox_device_model::Target;
use ferrox_ir::{Graph, NodeId, Value};
use ferrox_kernel_ir::{Array, Builder, Reg, Regs, Type};
use rustc_hash::FxHashMap;

use super::memory::Place;
use super::rows::Line;
use crate::access::Start;
use crate::group::UNROLLED;
use crate::index::{Index, Indices, TermsId};

/// Computes any [element](Emitter::element) of any value in one thread. It knows nothing of how threads share the work.
#[derive(Clone)]
pub(super) struct Emitter<'a> {
    pub graph: &'a Graph,
    pub target: &'a Target,
    pub b: Builder,
    /// The constant `true`, in the outermost scope.
    pub always: Reg,
    pub indices: Indices,
    pub index_type: Type,
    /// Where the graph's parameters are, and whichever other values have been stored.
    pub places: FxHashMap<Value, Place>,
    /// The array of each of a fusion's results.
    pub outputs: Vec<Array>,
    /// The register of each index variable.
    pub variables: Vec<Reg>,
    /// The registers of the indices, elements and clamped coordinates that have been computed.
    pub terms: FxHashMap<TermsId, Reg>,
    pub elements: FxHashMap<(Value, Index), Reg>,
    pub starts: FxHashMap<Start, (Index, Reg)>,
    pub provided: Provided,
    /// How many neighbouring elements the thread will ask for, which a segmented reduction may compute in one loop.
    pub run_length: usize,
    /// The longest reduction that a thread runs without a loop. A loop cannot index registers.
    pub unrolled: usize,
    /// Whether an element was asked for that another thread holds. The code is then useless.
    pub is_misplaced: bool,
}

/// Values that threads compute together. The kernel leaves them here before it asks for an element that needs them.
#[derive(Clone, Default)]
pub(super) struct Provided {
    /// The results of staged reductions: for each of the thread's rows, each element in the row, each result.
    pub reductions: FxHashMap<NodeId, Vec<Vec<Regs>>>,
    /// Which of those rows the element being computed belongs to.
    pub row: usize,
    /// Where the row's line of each transform is.
    pub transforms: FxHashMap<NodeId, Line>,
    /// The elements of matmuls that it may use.
    pub matmuls: Vec<(Value, Index, Reg)>,
}

/// What the emitter knows of the values of one graph.
pub(super) struct Scope<'a> {
    graph: &'a Graph,
    places: FxHashMap<Value, Place>,
    elements: FxHashMap<(Value, Index), Reg>,
    starts: FxHashMap<Start, (Index, Reg)>,
}

impl<'a> Emitter<'a> {
    pub fn new(graph: &'a Graph, mut b: Builder, has_large_arrays: bool, target: &'a Target) -> Self {
        Self {
            graph,
            target,
            always: b.truth(true),
            b,
            indices: Indices::new(),
            index_type: if has_large_arrays { Type::I64 } else { Type::I32 },
            places: FxHashMap::default(),
            outputs: Vec::new(),
            variables: Vec::new(),
            terms: FxHashMap::default(),
            elements: FxHashMap::default(),
            starts: FxHashMap::default(),
            provided: Provided::default(),
            run_length: 1,
            unrolled: UNROLLED,
            is_misplaced: false,
        }
    }

    /// Turns to a region, and returns the scope to go back to.
    pub fn enter(&mut self, region: &'a Graph, arguments: Vec<Place>) -> Scope<'a> {
        Scope {
            graph: replace(&mut self.graph, region),
            places: replace(&mut self.places, region.parameters().iter().copied().zip(arguments).collect()),
            elements: take(&mut self.elements),
            starts: take(&mut self.starts),
        }
    }

    pub fn leave(&mut self, outside: Scope<'a>) {
        Scope { graph: self.graph, places: self.places, elements: self.elements, starts: self.starts } = outside;
    }
}

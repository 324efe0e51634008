//! One convolution's descriptors, and the first engine that the library's heuristics rank and that is fit to use.

use std::iter;

use ferrox_ir::{Correlation, ElementType, Precision, Sought, WindowAxis, row_major_strides};
use ferrox_runtime::{Error, ErrorKind, Result};
use parking_lot::Mutex;

use self::attribute::*;
use super::api::Setting::*;
use super::api::{Api, Descriptor, Kind, Session, Setting};
use crate::driver::stream::Stream;
use crate::gemm::Addresses;
use crate::shutdown;

/// The numbers that `cudnn_graph.h` gives them.
mod attribute {
    pub const COMPUTE_TYPE: u32 = 100;
    pub const MODE: u32 = 101;
    pub const DILATIONS: u32 = 102;
    pub const STRIDES: u32 = 103;
    pub const HIGH_PADDING: u32 = 104;
    pub const LOW_PADDING: u32 = 105;
    pub const SPATIAL_RANK: u32 = 106;
    pub const HEURISTIC_MODE: u32 = 200;
    pub const HEURISTIC_GRAPH: u32 = 201;
    pub const HEURISTIC_RESULTS: u32 = 202;
    pub const ENGINE: u32 = 300;
    pub const PLAN_SESSION: u32 = 400;
    pub const PLAN_CONFIGURATION: u32 = 401;
    pub const PLAN_WORKSPACE: u32 = 402;
    pub const GRAPH_SESSION: u32 = 800;
    pub const GRAPH_OPERATIONS: u32 = 801;
    pub const TENSOR_ALIGNMENT: u32 = 900;
    pub const TENSOR_TYPE: u32 = 901;
    pub const TENSOR_DIMS: u32 = 902;
    pub const TENSOR_STRIDES: u32 = 903;
    pub const TENSOR_ID: u32 = 906;
    pub const ARGUMENT_IDS: u32 = 1000;
    pub const ARGUMENT_ADDRESSES: u32 = 1001;
    pub const ARGUMENT_WORKSPACE: u32 = 1003;
    /// Each with the number of its type.
    pub const NUMERICAL_NOTES: (u32, u32) = (1303, 11);
    pub const BEHAVIOUR_NOTES: (u32, u32) = (1305, 19);
}

const TENSOR_CORE: u32 = 1 << 0;
const NARROWS_OPERANDS: u32 = 1 << 1;
const NARROW_SUMS: u32 = 1 << 2;
const FFT: u32 = 1 << 3;
const NONDETERMINISTIC: u32 = 1 << 4;
/// An engine may carry only the note for the size of its tiles: 4x4, 6x6 or 13x13.
const WINOGRAD: u32 = 0b1111 << 5;
const COMPILES_AT_RUN_TIME: u32 = 1 << 0;

const CROSS_CORRELATION: u32 = 1;
/// The learnt model of speed, which is the better on unusual shapes; the quick one; and the engines that take anything.
const HEURISTICS: [u32; 3] = [1, 3, 2];
const MOST_CANDIDATES: usize = 64;
/// An engine may have this much workspace, and as much again as its three arrays take.
const SPARE_WORKSPACE_BYTES: usize = 128 << 20;

pub struct Plan {
    api: &'static Api,
    /// Not every engine's plan may be run by two threads at once, even through different sessions.
    plan: Mutex<Descriptor>,
    /// Of the two operands and the result.
    ids: [i64; 3],
    workspace_bytes: usize,
    /// Each is before those that it names.
    _sources: Vec<Descriptor>,
}

impl Plan {
    pub fn new(api: &'static Api, session: &Session, correlation: &Correlation) -> Result<Self> {
        let sources = describe_graph(api, session, correlation)?;
        let elements: usize = correlation.dims().iter().map(|dims| dims.iter().product::<usize>()).sum();
        let most_bytes = SPARE_WORKSPACE_BYTES + elements * correlation.element.bytes();
        let mut refusal = Error::new(ErrorKind::Unimplemented, "cuDNN has no deterministic engine for it");
        // The choice, and so the result's bits, must not depend on how much memory is free.
        let mut attempt = |kind, attributes: &[(u32, Setting<'_>)]| match api.describe(kind, attributes) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => Err(error),
            outcome => Ok(outcome.map_err(|error| refusal = error).ok()),
        };
        for mode in HEURISTICS {
            let attributes = [(HEURISTIC_MODE, HeuristicMode(mode)), (HEURISTIC_GRAPH, Descriptor(&sources[0]))];
            let Some(heuristic) = attempt(Kind::Heuristic, &attributes)? else { continue };
            for candidate in heuristic.descriptors(HEURISTIC_RESULTS, Kind::Configuration, MOST_CANDIDATES)? {
                if !is_fit(&candidate, correlation)? {
                    continue;
                }
                let attributes = [(PLAN_SESSION, Session(session)), (PLAN_CONFIGURATION, Descriptor(&candidate))];
                let Some(plan) = attempt(Kind::Plan, &attributes)? else { continue };
                let workspace_bytes = plan.integer(PLAN_WORKSPACE)? as usize;
                if workspace_bytes <= most_bytes {
                    let mut ids = [0, 1, 2];
                    ids[correlation.sought as usize..].rotate_left(1);
                    let _sources = [candidate, heuristic].into_iter().chain(sources).collect();
                    return Ok(Self { api, plan: plan.into(), ids, workspace_bytes, _sources });
                }
            }
        }
        Err(refusal)
    }

    pub fn workspace_bytes(&self) -> usize {
        self.workspace_bytes
    }

    pub fn issue(&self, stream: &Stream, addresses: Addresses, workspace: u64) -> Result<()> {
        let attributes = [
            (ARGUMENT_IDS, Integers(&self.ids)),
            (ARGUMENT_ADDRESSES, Addresses(&addresses)),
            (ARGUMENT_WORKSPACE, Addresses(&[workspace])),
        ];
        let plan = self.plan.lock();
        shutdown::guarded(|| self.api.execute(stream, &plan, &self.api.describe(Kind::Arguments, &attributes)?))
    }
}

/// An engine that narrows its operands works in f16, which overflows; TF32 is marked only as a use of tensor cores.
/// Transforms lose precision, and spread one NaN over its neighbours. No first result should wait for a compiler.
fn is_fit(configuration: &Descriptor, correlation: &Correlation) -> Result<bool> {
    let mut unfit = NONDETERMINISTIC | NARROWS_OPERANDS | NARROW_SUMS | FFT | WINOGRAD;
    if (correlation.element, correlation.precision) == (ElementType::F32, Precision::Highest) {
        unfit |= TENSOR_CORE;
    }
    let Some(engine) = configuration.descriptors(ENGINE, Kind::Engine, 1)?.pop() else { return Ok(false) };
    let [numerical, behaviour] = [NUMERICAL_NOTES, BEHAVIOUR_NOTES].map(|(attribute, ty)| engine.flags(attribute, ty));
    Ok(numerical? & unfit == 0 && behaviour? & COMPILES_AT_RUN_TIME == 0)
}

/// The graph of one operation, and then the descriptors that it names.
fn describe_graph(api: &'static Api, session: &Session, correlation: &Correlation) -> Result<Vec<Descriptor>> {
    let is_f64 = correlation.element == ElementType::F64;
    let [input, kernel, output] = [0, 1, 2].map(|id| describe_tensor(api, correlation, id));
    let (input, kernel, output) = (input?, kernel?, output?);

    let unit = iter::repeat_n(WindowAxis::sliding(1), missing_axes(correlation));
    let window: Vec<_> = unit.chain(correlation.window.iter().copied()).collect();
    let along = |number: fn(&WindowAxis) -> i64| window.iter().map(number).collect::<Vec<_>>();
    let convolution = api.describe(
        Kind::Convolution,
        &[
            (COMPUTE_TYPE, DataType(data_type(if is_f64 { ElementType::F64 } else { ElementType::F32 }))),
            (MODE, ConvolutionMode(CROSS_CORRELATION)),
            (SPATIAL_RANK, Integers(&[window.len() as i64])),
            (DILATIONS, Integers(&along(|axis| axis.dilation as i64))),
            (STRIDES, Integers(&along(|axis| axis.stride as i64))),
            (LOW_PADDING, Integers(&along(|axis| axis.padding.low))),
            (HIGH_PADDING, Integers(&along(|axis| axis.padding.high))),
        ],
    )?;

    // Each kind of operation numbers the same six attributes, in the same order.
    let (kind, first_attribute) = match correlation.sought {
        Sought::Output => (Kind::Forward, 700),
        Sought::Input => (Kind::BackwardData, 706),
        Sought::Kernel => (Kind::BackwardFilter, 712),
    };
    let scales = if is_f64 { [Double(1.0), Double(0.0)] } else { [Float(1.0), Float(0.0)] };
    let settings = scales.into_iter().chain([&convolution, &kernel, &input, &output].map(Descriptor));
    let operation = api.describe(kind, &(first_attribute..).zip(settings).collect::<Vec<_>>())?;
    let graph =
        api.describe(Kind::Graph, &[(GRAPH_SESSION, Session(session)), (GRAPH_OPERATIONS, Descriptor(&operation))])?;
    Ok(vec![graph, operation, convolution, input, kernel, output])
}

/// The library lists the features second, wherever they lie.
fn describe_tensor(api: &'static Api, correlation: &Correlation, id: usize) -> Result<Descriptor> {
    let mut dims = correlation.dims()[id].clone();
    dims.insert_many(1, iter::repeat_n(1, missing_axes(correlation)));
    let [dims, strides] = [&dims[..], &row_major_strides(&dims)[..]].map(|numbers| {
        let mut numbers: Vec<_> = numbers.iter().map(|&number| number as i64).collect();
        numbers[1..].rotate_right(1);
        numbers
    });
    api.describe(
        Kind::Tensor,
        &[
            (TENSOR_TYPE, DataType(data_type(correlation.element))),
            (TENSOR_DIMS, Integers(&dims)),
            (TENSOR_STRIDES, Integers(&strides)),
            (TENSOR_ID, Integers(&[id as i64])),
            (TENSOR_ALIGNMENT, Integers(&[16])),
        ],
    )
}

/// The library needs two spatial axes or more.
fn missing_axes(correlation: &Correlation) -> usize {
    2usize.saturating_sub(correlation.window.len())
}

fn data_type(element: ElementType) -> u32 {
    match element {
        ElementType::F64 => 1,
        ElementType::F16 => 2,
        ElementType::Bf16 => 9,
        _ => 0,
    }
}

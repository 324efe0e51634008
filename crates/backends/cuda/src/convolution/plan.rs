//! One convolution's descriptors, and the first engine that the library's heuristics rank and that is fit to use.

use std::iter;

use cudarc::cudnn::sys::{
    cudnnBackendAttributeName_t::*,
    cudnnBackendAttributeType_t::*,
    cudnnBackendBehaviorNote_t::*,
    cudnnBackendDescriptorType_t::*,
    cudnnBackendHeurMode_t::{self, *},
    cudnnBackendNumericalNote_t::{self, *},
    cudnnConvolutionMode_t::*,
    cudnnDataType_t::{self, *},
};
use ferrox_ir::{ComputedArray, Correlation, ElementType, Precision, WindowAxis, row_major_strides};
use ferrox_runtime::{Error, ErrorKind, Result};
use parking_lot::Mutex;

use super::api::Setting::*;
use super::api::{Api, Attribute, Descriptor, Kind, Session, Setting};
use crate::driver::stream::Stream;
use crate::gemm::Addresses;
use crate::shutdown;

/// The numerical notes that rule an engine out; [`is_fit`] says why.
const UNFIT_NOTES: [cudnnBackendNumericalNote_t; 8] = [
    CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC,
    CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS,
    CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION,
    CUDNN_NUMERICAL_NOTE_FFT,
    // A Winograd engine may carry only the note for the size of its tiles.
    CUDNN_NUMERICAL_NOTE_WINOGRAD,
    CUDNN_NUMERICAL_NOTE_WINOGRAD_TILE_4x4,
    CUDNN_NUMERICAL_NOTE_WINOGRAD_TILE_6x6,
    CUDNN_NUMERICAL_NOTE_WINOGRAD_TILE_13x13,
];
/// The learnt model of speed, which is the better on unusual shapes; the quick one; and the engines that take anything.
const HEURISTICS: [cudnnBackendHeurMode_t; 3] = [CUDNN_HEUR_MODE_B, CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK];
/// Along an axis of a filter. Up to this many, Winograd's transform loses about 1e-5 of the result, as it does under XLA.
const MOST_WINOGRAD_TAPS: usize = 3;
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
        let mut attempt = |kind, attributes: &[(Attribute, Setting<'_>)]| match api.describe(kind, attributes) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => Err(error),
            outcome => Ok(outcome.map_err(|error| refusal = error).ok()),
        };
        for mode in HEURISTICS {
            let attributes = [
                (CUDNN_ATTR_ENGINEHEUR_MODE, HeuristicMode(mode)),
                (CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, Descriptor(&sources[0])),
            ];
            let Some(heuristic) = attempt(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR, &attributes)? else { continue };
            for candidate in heuristic.descriptors(
                CUDNN_ATTR_ENGINEHEUR_RESULTS,
                CUDNN_BACKEND_ENGINECFG_DESCRIPTOR,
                MOST_CANDIDATES,
            )? {
                if !is_fit(&candidate, correlation)? {
                    continue;
                }
                let attributes = [
                    (CUDNN_ATTR_EXECUTION_PLAN_HANDLE, Session(session)),
                    (CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, Descriptor(&candidate)),
                ];
                let Some(plan) = attempt(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR, &attributes)? else { continue };
                let workspace_bytes = plan.integer(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE)? as usize;
                if workspace_bytes <= most_bytes {
                    let mut ids = [0, 1, 2];
                    ids[correlation.computed as usize..].rotate_left(1);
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
            (CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, Integers(&self.ids)),
            (CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, Addresses(&addresses)),
            (CUDNN_ATTR_VARIANT_PACK_WORKSPACE, Addresses(&[workspace])),
        ];
        let plan = self.plan.lock();
        shutdown::guarded(|| {
            self.api.execute(stream, &plan, &self.api.describe(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR, &attributes)?)
        })
    }
}

/// An engine that narrows its operands works in f16, which overflows; TF32 is marked only as a use of tensor cores.
/// Transforms lose precision, and spread one NaN over its neighbours. No first result should wait for a compiler.
fn is_fit(configuration: &Descriptor, correlation: &Correlation) -> Result<bool> {
    let Some(engine) =
        configuration.descriptors(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_BACKEND_ENGINE_DESCRIPTOR, 1)?.pop()
    else {
        return Ok(false);
    };
    let numerical = engine.flags(CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE)?;
    let behaviour = engine.flags(CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE, CUDNN_TYPE_BEHAVIOR_NOTE)?;
    let has = |notes: u32, note: u32| notes >> note & 1 == 1;
    let refuses_tf32 = (correlation.element, correlation.precision) == (ElementType::F32, Precision::Highest);
    let mut unfit = UNFIT_NOTES.into_iter().chain(refuses_tf32.then_some(CUDNN_NUMERICAL_NOTE_TENSOR_CORE));
    Ok(!unfit.any(|note| has(numerical, note as u32))
        && !has(behaviour, CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION as u32))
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
        CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR,
        &[
            (
                CUDNN_ATTR_CONVOLUTION_COMP_TYPE,
                DataType(data_type(if is_f64 { ElementType::F64 } else { ElementType::F32 })),
            ),
            (CUDNN_ATTR_CONVOLUTION_CONV_MODE, ConvolutionMode(CUDNN_CROSS_CORRELATION)),
            (CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, Integers(&[window.len() as i64])),
            (CUDNN_ATTR_CONVOLUTION_DILATIONS, Integers(&along(|axis| axis.dilation as i64))),
            (CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, Integers(&along(|axis| axis.stride as i64))),
            (CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, Integers(&along(|axis| axis.padding.low))),
            (CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, Integers(&along(|axis| axis.padding.high))),
        ],
    )?;

    let (kind, attributes) = operation_attributes(correlation.computed);
    let scales = if is_f64 { [Double(1.0), Double(0.0)] } else { [Float(1.0), Float(0.0)] };
    let settings = scales.into_iter().chain([&convolution, &kernel, &input, &output].map(Descriptor));
    let operation = api.describe(kind, &attributes.into_iter().zip(settings).collect::<Vec<_>>())?;
    let graph = api.describe(
        CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR,
        &[
            (CUDNN_ATTR_OPERATIONGRAPH_HANDLE, Session(session)),
            (CUDNN_ATTR_OPERATIONGRAPH_OPS, Descriptor(&operation)),
        ],
    )?;
    Ok(vec![graph, operation, convolution, input, kernel, output])
}

/// The kind of operation, and its attributes for the two scales, the convolution, the kernel, the input and the output.
fn operation_attributes(computed: ComputedArray) -> (Kind, [Attribute; 6]) {
    match computed {
        ComputedArray::Output => (
            CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
            [
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y,
            ],
        ),
        ComputedArray::Input => (
            CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
            [
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY,
            ],
        ),
        ComputedArray::Kernel => (
            CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
            [
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY,
            ],
        ),
    }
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
        CUDNN_BACKEND_TENSOR_DESCRIPTOR,
        &[
            (CUDNN_ATTR_TENSOR_DATA_TYPE, DataType(data_type(correlation.element))),
            (CUDNN_ATTR_TENSOR_DIMENSIONS, Integers(&dims)),
            (CUDNN_ATTR_TENSOR_STRIDES, Integers(&strides)),
            (CUDNN_ATTR_TENSOR_UNIQUE_ID, Integers(&[id as i64])),
            (CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, Integers(&[16])),
        ],
    )
}

/// How many spatial axes of size one to add. The library needs two or more.
///
/// Without tensor cores, its favourite engine for an f32 kernel's gradient uses Winograd's transform, which loses up
/// to 1% with a 5x5 filter, and no numerical note says so. That engine takes only two spatial axes and unit strides.
fn missing_axes(correlation: &Correlation) -> usize {
    let Correlation { computed, element, precision, window, .. } = correlation;
    let tempts_winograd = (*computed, *element, *precision)
        == (ComputedArray::Kernel, ElementType::F32, Precision::Highest)
        && window.iter().all(|axis| axis.stride == 1 && axis.dilation == 1)
        && window.iter().any(|axis| axis.size > MOST_WINOGRAD_TAPS);
    if tempts_winograd { 3usize } else { 2 }.saturating_sub(window.len())
}

fn data_type(element: ElementType) -> cudnnDataType_t {
    match element {
        ElementType::F64 => CUDNN_DATA_DOUBLE,
        ElementType::F16 => CUDNN_DATA_HALF,
        ElementType::Bf16 => CUDNN_DATA_BFLOAT16,
        _ => CUDNN_DATA_FLOAT,
    }
}

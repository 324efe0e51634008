//! Implements PJRT's compilation, and its queries about a compiled program.

use std::sync::{Arc, OnceLock};

use ferrox::Shape;
use ferrox::unstable::{self, Costs, Footprint, Format, Formats, Team};
use parking_lot::Mutex;

use crate::abi::{Address, Deleter, Header, List, Out, Text, Unused};
use crate::client::Client;
use crate::device::{Device, MemoryKind};
use crate::error::{Code, Error, Result};
use crate::layouts::LayoutText;
use crate::named_value::NamedValue;
use crate::shardings::Shardings;
use crate::{inspection, options, types};

const FORMAT: &[u8] = b"mlir";

#[repr(C)]
pub struct Program {
    header: Header,
    code: Text,
    format: Text,
}

/// A compiled program, with the arrays that are lent to callers who ask about it.
pub struct Compiled {
    /// As it is loaded on the first of its devices. Its shapes are those of one device's parts.
    pub inner: ferrox::Executable,
    pub team: Team,
    /// The positions of the parameters that the program marks as donated, in order.
    pub donated: Vec<usize>,
    /// `None` for one device.
    pub parameter_shardings: Option<Shardings>,
    pub output_shardings: Option<Shardings>,
    pub parameter_layouts: Vec<Address<LayoutText>>,
    pub output_layouts: Vec<Address<LayoutText>>,
    /// One for each parameter and result.
    pub formats: Formats,
    output_types: Vec<i32>,
    output_dims: Vec<usize>,
    output_ranks: Vec<usize>,
    output_kind_names: Vec<Address<u8>>,
    output_kind_lengths: Vec<usize>,
    pub options: Vec<u8>,
    costs: OnceLock<[NamedValue; 3]>,
}

pub type Executable = Arc<Compiled>;

pub struct Loaded {
    /// Empty once deleted.
    executable: Mutex<Option<Executable>>,
    /// Those in this process, in the order of their partitions.
    pub devices: Vec<Arc<Device>>,
    device_addresses: Vec<Address<Device>>,
    /// The replica and partition of each.
    logical_ids: Vec<[i32; 2]>,
    assignment: Vec<u8>,
}

impl Compiled {
    fn new(inner: ferrox::Executable, team: Team, options: &[u8]) -> Result<Self> {
        let partitioning = unstable::partitioning(&inner).filter(|partitioning| partitioning.devices > 1);
        let asked = unstable::formats(&inner);
        let formats = Formats {
            parameters: (0..inner.parameters().len()).map(|position| asked.parameter(position)).collect(),
            results: (0..inner.results().len()).map(|position| asked.result(position)).collect(),
        };
        let shown = |(stored, format): (_, &Format)| unstable::shown_shape(stored, &format.layout);
        let results: Vec<_> = inner.results().iter().zip(&formats.results).map(shown).collect();
        let output_kinds: Vec<_> = formats.results.iter().map(|format| format.space).collect();
        Ok(Self {
            team,
            donated: (0..inner.parameters().len()).filter(|&index| unstable::is_donated(&inner, index)).collect(),
            parameter_shardings: partitioning.map(Shardings::of_parameters),
            output_shardings: partitioning.map(Shardings::of_results),
            parameter_layouts: LayoutText::of_each(&formats.parameters, inner.parameters())?,
            output_layouts: LayoutText::of_each(&formats.results, &results)?,
            output_types: results.iter().map(|shape| types::number(shape.element())).collect::<Result<_>>()?,
            output_dims: results.iter().flat_map(Shape::dims).copied().collect(),
            output_ranks: results.iter().map(|shape| shape.dims().len()).collect(),
            output_kind_names: output_kinds.iter().map(|kind| Address(kind.name().as_ptr())).collect(),
            output_kind_lengths: output_kinds.iter().map(|kind| kind.name().len()).collect(),
            formats,
            options: options.to_vec(),
            costs: OnceLock::new(),
            inner,
        })
    }
}

impl Loaded {
    /// What `make` gives for the first of the devices that the serialised `options` assign, loaded on them all.
    pub fn new(
        client: &Client,
        options: &[u8],
        make: impl FnOnce(&ferrox::Device) -> ferrox::Result<ferrox::Executable>,
    ) -> Result<Box<Self>> {
        let ids = options::assigned_devices(client, options)?;
        let devices = ids.iter().map(|&id| client.device(id).cloned()).collect::<Result<Vec<_>>>()?;
        let members: Vec<_> = devices.iter().map(|device| (device.id as usize, device.inner().ok())).collect();
        let first = members.iter().find_map(|&(_, device)| device);
        let inner = make(first.unwrap_or(client.default_device().inner()?))?;
        let team = Team::new(&inner, members, Some(client.connector.clone()))?;
        let own = (0..).zip(devices).filter(|(_, device)| device.inner().is_ok());
        let (logical_ids, devices): (_, Vec<_>) = own.map(|(partition, device)| ([0, partition], device)).unzip();
        Ok(Box::new(Self {
            executable: Mutex::new(Some(Arc::new(Compiled::new(inner, team, options)?))),
            device_addresses: devices.iter().map(|device| Address::of(&**device)).collect(),
            logical_ids,
            devices,
            assignment: options::assignment(&ids),
        }))
    }

    pub fn executable(&self) -> Result<Executable> {
        self.executable.lock().clone().ok_or_else(|| Error::new(Code::FailedPrecondition, "the executable was deleted"))
    }
}

pub fn compile(client: &Client, program: &Program, options: &[u8], loaded: Out<Box<Loaded>>) -> Result<()> {
    // SAFETY: both lists are the caller's, and outlive the call.
    let (code, format) = unsafe { (program.code.items()?, program.format.items()?) };
    if format != FORMAT {
        return Err(Error::unimplemented(&format!("programs in the format {:?}", String::from_utf8_lossy(format))));
    }
    loaded.set(Loaded::new(client, options, |device| unstable::compile(device, code, unstable::ORIGIN))?);
    Ok(())
}

pub fn unloaded(loaded: &Loaded, executable: Out<Box<Executable>>) -> Result<()> {
    executable.set(Box::new(loaded.executable()?));
    Ok(())
}

pub fn delete(loaded: &Loaded) -> Result<()> {
    *loaded.executable.lock() = None;
    Ok(())
}

pub fn is_deleted(loaded: &Loaded, is_deleted: Out<bool>) -> Result<()> {
    is_deleted.set(loaded.executable.lock().is_none());
    Ok(())
}

pub fn devices(loaded: &Loaded, devices: Out<List<Address<Device>>>) -> Result<()> {
    devices.lend(&loaded.device_addresses);
    Ok(())
}

pub fn logical_ids(loaded: &Loaded, ids: Out<List<[i32; 2]>>) -> Result<()> {
    ids.lend(&loaded.logical_ids);
    Ok(())
}

pub fn device_assignment(loaded: &Loaded, assignment: Out<Text>, deleter: Out<Deleter>) -> Result<()> {
    assignment.lend(&loaded.assignment);
    deleter.set(Deleter::NOTHING);
    Ok(())
}

pub fn compile_options(executable: &Executable, options: Out<Text>, deleter: Out<Deleter>) -> Result<()> {
    options.lend(&executable.options);
    deleter.set(Deleter::NOTHING);
    Ok(())
}

pub fn name(executable: &Executable, name: Out<Text>) -> Result<()> {
    name.lend(executable.inner.name().as_bytes());
    Ok(())
}

pub fn partition_count(executable: &Executable, count: Out<usize>) -> Result<()> {
    count.set(unstable::partitioning(&executable.inner).map_or(1, |partitioning| partitioning.devices));
    Ok(())
}

pub fn replica_count(_executable: Unused, count: Out<usize>) -> Result<()> {
    count.set(1);
    Ok(())
}

pub fn output_count(executable: &Executable, count: Out<usize>) -> Result<()> {
    count.set(executable.output_types.len());
    Ok(())
}

pub fn output_types(executable: &Executable, types: Out<List<i32>>) -> Result<()> {
    types.lend(&executable.output_types);
    Ok(())
}

pub fn output_dims(
    executable: &Executable,
    count: Out<usize>,
    dims: Out<*const usize>,
    ranks: Out<*const usize>,
) -> Result<()> {
    dims.set(executable.output_dims.as_ptr());
    ranks.set(executable.output_ranks.as_ptr());
    output_count(executable, count)
}

pub fn output_memory_kinds(
    executable: &Executable,
    count: Out<usize>,
    names: Out<*const Address<u8>>,
    lengths: Out<*const usize>,
) -> Result<()> {
    names.set(executable.output_kind_names.as_ptr());
    lengths.set(executable.output_kind_lengths.as_ptr());
    output_count(executable, count)
}

/// Gives back the StableHLO that was compiled, since thunks have no form that the caller could read.
pub fn program(executable: &Executable, program: Address<Program>) -> Result<()> {
    inspection::remember(executable);
    let source = unstable::source(&executable.inner);
    let program = program.non_null()?.as_ptr();
    // SAFETY: the caller's struct is writable, and its `code` is null or has room for as many bytes as it says.
    unsafe {
        let start = (*program).code.start;
        if !start.0.is_null() {
            if (*program).code.len < source.len() {
                return Err(Error::invalid(format!("the program needs room for {} bytes", source.len())));
            }
            start.fill(source.iter().copied())?;
        }
        (*program).code.len = source.len();
        (*program).format = List::of(FORMAT);
    }
    Ok(())
}

pub fn code_size(executable: &Executable, bytes: Out<usize>) -> Result<()> {
    bytes.set(Footprint::of(&executable.inner, MemoryKind::Device).code);
    Ok(())
}

pub fn memory_stats(
    executable: &Executable,
    on_device: Out<[usize; 5]>,
    on_host: Out<[usize; 5]>,
    peak_and_total: Out<[usize; 2]>,
    allocated: Option<Out<usize>>,
    allocated_throughout: Option<Out<usize>>,
    peak_heap: Option<Out<usize>>,
) -> Result<()> {
    let [device, host] = [MemoryKind::Device, MemoryKind::Host].map(|kind| Footprint::of(&executable.inner, kind));
    let fields = |of: &Footprint| [of.code, of.arguments, of.results, of.aliased, of.temporaries];
    on_device.set(fields(&device));
    on_host.set(fields(&host));
    let Footprint { peak, temporaries, .. } = device;
    peak_and_total.set([peak; 2]);
    for (field, bytes) in
        [(allocated, peak), (allocated_throughout, peak.saturating_sub(temporaries)), (peak_heap, temporaries)]
    {
        field.into_iter().for_each(|field| field.set(bytes));
    }
    Ok(())
}

pub fn cost_analysis(executable: &Executable, count: Out<usize>, first: Out<*const NamedValue>) -> Result<()> {
    let Costs { flops, bytes_accessed, seconds } = Costs::of(&executable.inner)?;
    let costs = executable.costs.get_or_init(|| {
        [("flops", flops), ("bytes accessed", bytes_accessed), ("optimal_seconds", seconds)]
            .map(|(name, value)| NamedValue::float(name, value as f32))
    });
    count.set(costs.len());
    first.set(costs.as_ptr());
    Ok(())
}

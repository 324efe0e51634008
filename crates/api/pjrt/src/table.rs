//! The table of functions, in the order of version 0.112 of the PJRT C API.

use crate::abi::{Address, Header, Slot, slot};
use crate::callbacks::Stream;
use crate::client::Client;
use crate::error::{Error, Result};
use crate::event::Event;
use crate::executable::{Executable, Loaded};
use crate::{
    buffer, callbacks, client, device, error, event, exchange, executable, execute, profiler, serialize, transfer,
};

#[repr(C)]
struct Version {
    header: Header,
    major: i32,
    minor: i32,
}

#[repr(C)]
pub struct Api {
    header: Header,
    version: Version,
    slots: [Slot; 138],
}

/// A name without a handler answers UNIMPLEMENTED.
macro_rules! slots {
    (@ $name:ident) => { slot!(|| Err(Error::unimplemented(concat!("PJRT_", stringify!($name))))) };
    (@ $name:ident $handler:expr) => { slot!($handler) };
    ($($name:ident $(=> $handler:expr)?,)*) => { [$(slots!(@ $name $($handler)?)),*] };
}

pub static API: Api = Api {
    header: Header::of::<Api>(Address::of(&profiler::PROFILER).erased()),
    version: Version { header: Header::of::<Version>(Address::NULL), major: 0, minor: 112 },
    slots: slots! {
        Error_Destroy => destroy::<Error>,
        Error_Message => error::message,
        Error_GetCode => error::code,
        Plugin_Initialize => client::initialize_plugin,
        Plugin_Attributes => client::plugin_attributes,
        Event_Destroy => destroy::<Event>,
        Event_IsReady => event::is_ready,
        Event_Error => event::wait,
        Event_Await => event::wait,
        Event_OnReady => event::on_ready,
        Client_Create => client::create,
        Client_Destroy => destroy::<Client>,
        Client_PlatformName => client::platform_name,
        Client_ProcessIndex => client::process_index,
        Client_PlatformVersion => client::platform_version,
        Client_Devices => client::devices,
        Client_AddressableDevices => client::addressable_devices,
        Client_LookupDevice => client::look_up_device,
        Client_LookupAddressableDevice => client::look_up_addressable_device,
        Client_AddressableMemories => client::memories,
        Client_Compile => executable::compile,
        Client_DefaultDeviceAssignment => client::default_device_assignment,
        Client_BufferFromHostBuffer => transfer::from_host,
        DeviceDescription_Id => device::id,
        DeviceDescription_ProcessIndex => device::process_index,
        DeviceDescription_Attributes => device::description_attributes,
        DeviceDescription_Kind => device::kind,
        DeviceDescription_DebugString => device::short_name,
        DeviceDescription_ToString => device::long_name,
        Device_GetDescription => device::description,
        Device_IsAddressable => device::is_addressable,
        Device_LocalHardwareId => device::local_id,
        Device_AddressableMemories => device::memories,
        Device_DefaultMemory => device::default_memory,
        Device_MemoryStats => device::memory_stats,
        Memory_Id => device::memory_id,
        Memory_Kind => device::memory_kind,
        Memory_DebugString => device::memory_name,
        Memory_ToString => device::memory_name,
        Memory_AddressableByDevices => device::memory_devices,
        Executable_Destroy => destroy::<Executable>,
        Executable_Name => executable::name,
        Executable_NumReplicas => executable::replica_count,
        Executable_NumPartitions => executable::partition_count,
        Executable_NumOutputs => executable::output_count,
        Executable_SizeOfGeneratedCodeInBytes => executable::code_size,
        Executable_GetCostAnalysis => executable::cost_analysis,
        Executable_OutputMemoryKinds => executable::output_memory_kinds,
        Executable_OptimizedProgram => executable::program,
        Executable_Serialize => serialize::serialize,
        LoadedExecutable_Destroy => destroy::<Loaded>,
        LoadedExecutable_GetExecutable => executable::unloaded,
        LoadedExecutable_AddressableDevices => executable::devices,
        LoadedExecutable_Delete => executable::delete,
        LoadedExecutable_IsDeleted => executable::is_deleted,
        LoadedExecutable_Execute => execute::execute,
        Executable_DeserializeAndLoad => serialize::deserialize,
        LoadedExecutable_Fingerprint,
        Buffer_Destroy => buffer::destroy,
        Buffer_ElementType => buffer::element_type,
        Buffer_Dimensions => buffer::dims,
        Buffer_UnpaddedDimensions => buffer::dims,
        Buffer_DynamicDimensionIndices => buffer::dynamic_dims,
        Buffer_GetMemoryLayout,
        Buffer_OnDeviceSizeInBytes => buffer::size,
        Buffer_Device => buffer::device,
        Buffer_Memory => buffer::memory,
        Buffer_Delete => buffer::delete,
        Buffer_IsDeleted => buffer::is_deleted,
        Buffer_CopyToDevice => transfer::copy_to_device,
        Buffer_ToHostBuffer => transfer::to_host,
        Buffer_IsOnCpu => buffer::is_on_cpu,
        Buffer_ReadyEvent => buffer::ready,
        Buffer_UnsafePointer => buffer::address,
        Buffer_IncreaseExternalReferenceCount => buffer::lend,
        Buffer_DecreaseExternalReferenceCount => buffer::take_back,
        Buffer_OpaqueDeviceMemoryDataPointer => buffer::address,
        CopyToDeviceStream_Destroy => destroy::<Stream>,
        CopyToDeviceStream_AddChunk => callbacks::add_chunk,
        CopyToDeviceStream_TotalBytes => callbacks::total_bytes,
        CopyToDeviceStream_GranuleSize => callbacks::granule_size,
        CopyToDeviceStream_CurrentBytes => callbacks::current_bytes,
        TopologyDescription_Create,
        TopologyDescription_Destroy,
        TopologyDescription_PlatformName,
        TopologyDescription_PlatformVersion,
        TopologyDescription_GetDeviceDescriptions,
        TopologyDescription_Serialize,
        TopologyDescription_Attributes,
        Compile,
        Executable_OutputElementTypes => executable::output_types,
        Executable_OutputDimensions => executable::output_dims,
        Buffer_CopyToMemory => transfer::copy_to_memory,
        Client_CreateViewOfDeviceBuffer => exchange::view,
        Executable_Fingerprint,
        Client_TopologyDescription,
        Executable_GetCompiledMemoryStats => executable::memory_stats,
        Memory_Kind_Id => device::memory_kind_id,
        ExecuteContext_Create,
        ExecuteContext_Destroy,
        Buffer_CopyRawToHost,
        AsyncHostToDeviceTransferManager_Destroy,
        AsyncHostToDeviceTransferManager_TransferData,
        Client_CreateBuffersForAsyncHostToDevice,
        AsyncHostToDeviceTransferManager_RetrieveBuffer,
        AsyncHostToDeviceTransferManager_Device,
        AsyncHostToDeviceTransferManager_BufferCount,
        AsyncHostToDeviceTransferManager_BufferSize,
        AsyncHostToDeviceTransferManager_SetBufferError,
        AsyncHostToDeviceTransferManager_AddMetadata,
        Client_DmaMap,
        Client_DmaUnmap,
        Client_CreateUninitializedBuffer,
        Client_UpdateGlobalProcessInfo => client::update_processes,
        TopologyDescription_Deserialize,
        Client_CreateAliasBuffer,
        Client_FulfillAliasBuffer,
        LoadedExecutable_GetDeviceAssignment => executable::device_assignment,
        Client_CreateErrorBuffer,
        AsyncHostToDeviceTransferManager_TransferLiteral,
        Buffer_CopyRawToHostFuture,
        Device_PoisonExecution,
        Device_CreateAsyncTrackingEvent,
        AsyncTrackingEvent_Destroy,
        Executable_GetCompileOptions => executable::compile_options,
        Buffer_DonateWithControlDependency,
        Event_Create,
        Event_Set,
        Device_GetAttributes => device::attributes,
        Client_Load,
        LoadedExecutable_AddressableDeviceLogicalIds => executable::logical_ids,
        Buffer_Bitcast,
        Error_ForEachPayload => succeed,
        TopologyDescription_Fingerprint,
        Executable_ParameterMemoryKinds,
        Device_ClearMemoryStats,
        TopologyDescription_MakeCanonicalShapeForMemorySpace,
        TopologyDescription_GetMemorySpaceKindIds,
    },
};

pub fn destroy<T>(object: Option<Box<T>>) -> Result<()> {
    // A destructor could wait for a lock whose holder did not come along.
    if ferrox::unstable::is_forked_child() {
        std::mem::forget(object);
    }
    Ok(())
}

fn succeed() -> Result<()> {
    Ok(())
}

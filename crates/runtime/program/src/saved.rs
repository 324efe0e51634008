//! The saved format, which `docs/saved-programs.md` describes.
//!
//! The header and the `Envelope` are kept for ever. The payload inside belongs to one build of Ferrox, and any other
//! compiles the envelope's source instead.

use std::sync::Arc;

use ferrox_device_model::{Architecture, Capability};
use prost::Message;
use prost::bytes::Bytes;

use crate::proto::{self, Malformed};
use crate::{Cubin, Program};

/// As in PNG, the first byte is not text, and the last four show a conversion of line ends.
const MAGIC: &[u8; 8] = b"\x89FRX\r\n\x1a\n";
const FORMAT_VERSION: u32 = 1;
pub const HEADER_BYTES: usize = 28;

/// Why a file cannot be loaded.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum LoadError {
    #[error("this is not a saved program")]
    NotSaved,
    #[error("the saved program is truncated: it has {actual} bytes, and needs {expected}")]
    Truncated { actual: u64, expected: u64 },
    #[error("the saved program is corrupt: {0}")]
    Corrupt(#[from] Malformed),
    #[error("the saved program has format version {0}, newer than this Ferrox's {FORMAT_VERSION}: upgrade Ferrox")]
    Newer(u32),
}

#[derive(Clone, Debug)]
pub struct Saved {
    /// The name of the target that the program was compiled for.
    pub device: String,
    pub architecture: Architecture,
    /// StableHLO text or bytecode.
    pub source: Vec<u8>,
    /// Absent if a build with another payload version wrote the file.
    pub compiled: Option<(Program, Vec<Cubin>)>,
}

#[derive(Message)]
struct Envelope {
    #[prost(string, tag = 1)]
    device: String,
    /// Absent for the CPU.
    #[prost(message, optional, tag = 2)]
    capability: Option<ComputeCapability>,
    #[prost(bytes = "vec", tag = 3)]
    source: Vec<u8>,
    #[prost(string, tag = 4)]
    payload_version: String,
    #[prost(bytes = "bytes", tag = 5)]
    payload: Bytes,
}

#[derive(Message)]
struct ComputeCapability {
    #[prost(uint32, tag = 1)]
    major: u32,
    #[prost(uint32, tag = 2)]
    minor: u32,
}

#[derive(Message)]
struct Payload {
    #[prost(message, required, tag = 1)]
    program: proto::Program,
    #[prost(message, repeated, tag = 2)]
    cubins: Vec<MachineCode>,
}

#[derive(Message)]
struct MachineCode {
    #[prost(uint64, repeated, tag = 1)]
    kernels: Vec<u64>,
    #[prost(bytes = "vec", tag = 2)]
    image: Vec<u8>,
}

/// Whether `bytes` are meant as a saved program, however damaged.
pub fn is_saved(bytes: &[u8]) -> bool {
    !bytes.is_empty() && bytes.iter().zip(&MAGIC[..4]).all(|(byte, magic)| byte == magic)
}

/// `source` is the StableHLO that `program` was compiled from. `payload_version` must differ between any two builds
/// that differ in a type that a program holds, whichever crate defines it.
pub fn encode(program: &Program, cubins: &[Cubin], source: &[u8], payload_version: &str) -> Vec<u8> {
    let code = |cubin: &Cubin| MachineCode {
        kernels: cubin.kernels.iter().map(|&index| index as u64).collect(),
        image: cubin.image.to_vec(),
    };
    let payload = Payload { program: program.to_proto(), cubins: cubins.iter().map(code).collect() }.encode_to_vec();
    let capability = match program.target.architecture {
        Architecture::Cpu => None,
        Architecture::Gpu(Capability { major, minor }) => Some(ComputeCapability { major, minor }),
    };
    let (device, source, payload) = (program.target.name.clone(), source.to_vec(), payload.into());
    seal(&Envelope { device, capability, source, payload_version: payload_version.into(), payload }.encode_to_vec())
}

/// The file that holds an encoded envelope.
pub fn seal(body: &[u8]) -> Vec<u8> {
    let mut file = Vec::with_capacity(HEADER_BYTES + body.len());
    file.extend(MAGIC);
    file.extend(FORMAT_VERSION.to_le_bytes());
    file.extend((body.len() as u64).to_le_bytes());
    file.extend(crc32fast::hash(body).to_le_bytes());
    file.extend(crc32fast::hash(&file).to_le_bytes());
    file.extend(body);
    file
}

/// Decodes the payload only if the file was written with this `payload_version`.
pub fn decode(file: &[u8], payload_version: &str) -> Result<Saved, LoadError> {
    let envelope = Envelope::decode(body(file)?).map_err(corrupt)?;
    let architecture = envelope
        .capability
        .map_or(Architecture::Cpu, |ComputeCapability { major, minor }| Architecture::Gpu(Capability { major, minor }));
    let compiled = (envelope.payload_version == payload_version).then(|| compiled(envelope.payload)).transpose()?;
    Ok(Saved { device: envelope.device, architecture, source: envelope.source, compiled })
}

/// What follows the header, if both are whole and unchanged.
fn body(file: &[u8]) -> Result<&[u8], LoadError> {
    if !file.is_empty() && !is_saved(file) {
        return Err(LoadError::NotSaved);
    }
    let truncated = |expected| LoadError::Truncated { actual: file.len() as u64, expected };
    let (header, body) = file.split_at_checked(HEADER_BYTES).ok_or_else(|| truncated(HEADER_BYTES as u64))?;
    let word = |at: usize| u32::from_le_bytes([header[at], header[at + 1], header[at + 2], header[at + 3]]);
    if !header.starts_with(MAGIC) {
        return Err(corrupt("its first bytes have changed, as they do if it is copied as text"));
    }
    // With a checksum of its own, a damaged header never passes for that of a newer or a longer file.
    if crc32fast::hash(&header[..24]) != word(24) || word(8) == 0 {
        return Err(corrupt("the checksum of its header does not match"));
    }
    if word(8) > FORMAT_VERSION {
        return Err(LoadError::Newer(word(8)));
    }
    let (length, actual) = (u64::from(word(12)) | u64::from(word(16)) << 32, body.len() as u64);
    if actual < length {
        return Err(truncated(length.saturating_add(HEADER_BYTES as u64)));
    }
    if actual > length {
        return Err(corrupt(format_args!("{} bytes follow its end", actual - length)));
    }
    if crc32fast::hash(body) != word(20) {
        return Err(corrupt("its checksum does not match"));
    }
    Ok(body)
}

fn compiled(payload: Bytes) -> Result<(Program, Vec<Cubin>), LoadError> {
    let Payload { program, cubins } = Payload::decode(payload).map_err(corrupt)?;
    let program = Program::from_proto(program)?;
    let cubin = |MachineCode { kernels, image }| {
        if image.is_empty() || kernels.iter().any(|&index| index >= program.kernels.len() as u64) {
            return Err(corrupt("a cubin does not fit the kernels"));
        }
        Ok(Cubin { kernels: kernels.into_iter().map(|index| index as usize).collect(), image: Arc::from(image) })
    };
    let cubins = cubins.into_iter().map(cubin).collect::<Result<_, _>>()?;
    Ok((program, cubins))
}

fn corrupt(cause: impl ToString) -> LoadError {
    LoadError::Corrupt(Malformed(cause.to_string()))
}

//! Serialises an executable for JAX, as a saved program together with the compile options that PJRT wants back.

use ferrox::unstable;
use prost::Message;

use crate::abi::{Deleter, Out, Text};
use crate::client::Client;
use crate::error::{Error, Result};
use crate::executable::{Executable, Loaded};

#[derive(Message)]
struct Serialized {
    #[prost(bytes, tag = 1)]
    program: Vec<u8>,
    #[prost(bytes, tag = 2)]
    options: Vec<u8>,
}

pub fn serialize(executable: &Executable, bytes: Out<Text>, deleter: Out<Deleter>) -> Result<()> {
    let serialized = Serialized { program: executable.inner.save()?, options: executable.options.clone() };
    let serialized = serialized.encode_to_vec();
    bytes.lend(&serialized);
    deleter.set(Deleter::owning(serialized));
    Ok(())
}

/// JAX's cache does not know which libraries are installed, so a program made for others is compiled again.
pub fn deserialize(client: &Client, bytes: &[u8], loaded: Out<Box<Loaded>>, new_options: &[u8]) -> Result<()> {
    let Serialized { program, options } = Serialized::decode(bytes)
        .map_err(|error| Error::invalid(format!("the serialized executable is truncated or corrupt: {error}")))?;
    let options = if new_options.is_empty() { &options } else { new_options };
    loaded.set(Loaded::new(client, options, |device| unstable::load_or_retarget(device, &program))?);
    Ok(())
}

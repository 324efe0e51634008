//! Reads a StableHLO program into the graph IR of `ferrox-ir`. This is the first stage of compilation.
//!
//! JAX sends MLIR bytecode in VHLO, the versioned form of StableHLO, while tests and the command line also use text.
//! Both are parsed here, without linking MLIR. Each parser, `bytecode` and `text`, decodes its input into the same
//! small `tree` of MLIR operations and knows nothing of their meaning. `import` turns that tree into the graph IR. The
//! entry point is [`read`].

mod bytecode;
mod dense;
mod error;
mod import;
mod limits;
mod location;
mod text;
mod tree;
mod types;

pub use error::ReadError;
use ferrox_ir::Module;

/// The newest version of StableHLO whose bytecode can be read.
pub const VERSION: [i64; 3] = [1, 25, 3];

/// Reads a program from bytecode or text. `origin` is the name of its file, for messages and source locations.
pub fn read(source: &[u8], origin: &str) -> Result<Module, ReadError> {
    // Both forms spell the name out. A program that lacks it has every array on the device, whatever it marks.
    let names_host_memory = memchr::memmem::find(source, import::HOST_MEMORY.as_bytes()).is_some();
    import::import(&parse(source, origin)?, origin, names_host_memory)
}

fn parse<'a>(source: &'a [u8], origin: &'a str) -> Result<tree::Program<'a>, ReadError> {
    if source.starts_with(bytecode::MAGIC) { bytecode::parse(source, origin) } else { text::parse(source, origin) }
}

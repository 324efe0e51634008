//! Kernel IR to PTX.
//!
//! The translation is nearly one to one, in a single pass; register allocation and scheduling are the assembler's. The
//! exception is arithmetic on 16-bit floats, where neighbouring elements share an instruction: see `pairs.rs`.

/// Appends an instruction, given as to `format!`, to a [`writer::Writer`].
macro_rules! put {
    ($writer:expr, $($format:tt)*) => {
        $writer.instruction(format_args!($($format)*))
    };
}

mod expr;
mod float8;
mod halves;
mod isa;
mod memory;
mod mma;
mod operand;
mod overlap;
mod packed;
mod pairs;
mod pipelining;
mod specialisation;
mod tiles;
mod uses;
mod writer;

use ferrox_kernel_ir::Kernel;
use itertools::Itertools;

use isa::Isa;
use writer::Writer;

/// A module for compute capability `major.minor`, which is at least 7.5. Its one entry has the kernel's name, and
/// takes the buffers and then the scalars, 64 bits each, and then the descriptors of its tensor maps. A kernel with
/// segments takes its buffers as one array.
///
/// An unknown capability gets the code of the newest one before it, which the driver compiles forwards.
pub fn emit(kernel: &Kernel, major: u32, minor: u32) -> String {
    let (isa, kernel) = (Isa::of(major, minor), &*pipelining::pipelined(kernel));
    let arguments = kernel.buffers.len() + kernel.scalars as usize;
    let parameters = match kernel.segments {
        Some(_) => format!(".param .u64 $table[{arguments}]"),
        None => {
            let maps = (0..kernel.tensor_maps().len()).map(|index| format!(".param .align 64 .b8 $map{index}[128]"));
            (0..arguments).map(|index| format!(".param .u64 $arg{index}")).chain(maps).join(", ")
        }
    };
    let writer = Writer::new(kernel, isa);
    let bytes = writer.uses.bytes;
    let (declarations, body) = writer.finish();
    let Kernel { name, threads, .. } = kernel;
    let header = isa.header(kernel.resident_blocks.is_some(), bytes, arguments + 16 * kernel.tensor_maps().len());
    let (dynamic, residents) = kernel.resident_blocks.map_or_else(Default::default, |blocks| {
        (".extern .shared .align 1024 .b8 $dynamic[];\n", format!(".minnctapersm {blocks}\n"))
    });
    let cluster = match kernel.cluster() {
        1 => String::new(),
        blocks => format!(".explicitcluster\n.reqnctapercluster {blocks}, 1, 1\n"),
    };
    format!(
        "{header}{dynamic}\n.visible .entry {name}({parameters})\n.reqntid {threads}\n{residents}{cluster}\
         {{\n{declarations}\n{body}}}\n"
    )
}

//! Kernel IR to PTX.
//!
//! The translation is nearly one to one, in a single pass; register allocation and scheduling are the assembler's.

/// Appends an instruction, given as to `format!`, to a [`writer::Writer`].
macro_rules! put {
    ($writer:expr, $($format:tt)*) => {
        $writer.instruction(format_args!($($format)*))
    };
}

mod bf16;
mod expr;
mod memory;
mod mma;
mod operand;
mod overlap;
mod tiles;
mod uses;
mod writer;

use ferrox_kernel::Kernel;
use itertools::Itertools;

use writer::Writer;

/// Architectures, each with the first PTX version that knows it, which the widest range of drivers accepts.
const TARGETS: [(u32, &str); 11] = [
    (75, "6.3"),
    (80, "7.0"),
    (86, "7.1"),
    (87, "7.4"),
    (89, "7.8"),
    (90, "7.8"),
    (100, "8.6"),
    (103, "8.8"),
    (110, "9.0"),
    (120, "8.7"),
    (121, "8.8"),
];

/// A module for compute capability `major.minor`, which is at least 7.5. Its one entry has the kernel's name, and
/// takes the buffers and then the scalars, 64 bits each. A kernel with segments takes them as one array.
///
/// An unknown capability gets the code of the newest one before it, which the driver compiles forwards.
pub fn emit(kernel: &Kernel, major: u32, minor: u32) -> String {
    let (sm, version) = TARGETS.into_iter().rfind(|&(sm, _)| sm <= major * 10 + minor).unwrap_or(TARGETS[0]);
    let arguments = kernel.buffers.len() + kernel.scalars as usize;
    let parameters = match kernel.segments {
        Some(_) => format!(".param .u64 $table[{arguments}]"),
        None => (0..arguments).map(|index| format!(".param .u64 $arg{index}")).join(", "),
    };
    let (declarations, body) = Writer::new(kernel, sm).finish();
    let Kernel { name, threads, .. } = kernel;
    let (version, features) = match (kernel.resident_blocks, sm) {
        (Some(_), ..90) => ("7.8", ""),
        (Some(_), 90) => ("8.0", "a"),
        _ => (version, ""),
    };
    let (dynamic, residents) = kernel.resident_blocks.map_or_else(Default::default, |blocks| {
        (".extern .shared .align 1024 .b8 $dynamic[];\n", format!(".minnctapersm {blocks}\n"))
    });
    format!(
        ".version {version}\n.target sm_{sm}{features}\n.address_size 64\n{dynamic}\n\
         .visible .entry {name}({parameters})\n.reqntid {threads}\n{residents}{{\n{declarations}\n{body}}}\n"
    )
}

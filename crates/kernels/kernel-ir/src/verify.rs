//! The verifier: checks the rules of the kernel IR that hold on every target and need no launch.
//!
//! The kernel as a whole
//! - Its name is a C identifier, and a block has from 1 to 1,024 threads.
//! - `resident_blocks` is not zero.
//! - Segments are not empty, have buffers of the same storage and access, and take no scalars.
//! - Only a kernel that starts early and has no segments has an [`Access::EarlyRead`] buffer.
//!
//! Registers
//! - Each one exists, and is written before it is read.
//! - A value is written by one statement only. A variable is written only by assignments and tile matmuls.
//! - What a loop or a branch defines is not read after it, except for a variable that both branches assign.
//!
//! Types
//! - The operands and results of every expression and statement have the types that it takes.
//! - A constant fits its type, and a scalar argument exists.
//!
//! Memory
//! - Each array exists and is indexed by an integer, and the registers moved have the type of its storage.
//! - A load or a store moves a power of two of elements, and at most [`VECTOR_BYTES`].
//! - No store is to a [`Access::Read`] or [`Access::EarlyRead`] buffer.
//! - An atomic is an associative and commutative op on a writable I32 or I64, and a prefetch is of global memory.
//!
//! Control flow
//! - A break is directly in the body of a loop, and every loop has one.
//!
//! Threads that work together
//! - A shuffle, a ballot or an `Mma` is in a block of whole warps. A CPU's block of 16 may shuffle within itself.
//! - An `Mma` takes no 8-bit format.
//! - A tile statement is in a kernel that has `resident_blocks`.
//! - An asynchronous copy moves one or four words from a read-only buffer to shared memory.
//! - A tile matmul is in a block of whole warpgroups, reads I32 arrays in shared memory, and has a shape and formats
//!   that `wgmma` has.
//!
//! Specialised warps
//! - Only a kernel that declares them has their statements. It has `resident_blocks` and whole warps, and no segments,
//!   block-wide barriers or atomics.
//! - A cluster has from 1 to 8 blocks. A barrier object expects at least one arrival, and fewer than 2²⁰ arrivals or
//!   bytes.
//! - A tensor map is of a read-only buffer, is not empty, and has a stride and a box that the TMA takes.
//! - The barrier objects and tensor maps that statements name exist, and a tensor copy is to I32 in shared memory.
//!
//! The simulator checks what depends on values: bounds, alignment, races, deadlocks, and that every thread reaches each
//! barrier.
//! The limits on shared memory and on arguments differ between targets, so the compiler checks those.

mod expr;
mod scopes;
mod specialisation;
mod tiles;

use std::fmt;

use self::scopes::Scopes;
use crate::{Access, Address, Array, Kernel, Reg, Segments, Statement, Storage, Type, VECTOR_BYTES, WARP};

/// CUDA's limit on a block, which is the same on every card.
const MOST_THREADS: u32 = 1024;

/// The first rule that a kernel breaks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct VerifyError {
    pub kernel: String,
    /// The statement's number, from zero in the order in which the kernel is printed, and its text. `None` if the fault
    /// is in the kernel's declarations.
    pub statement: Option<(usize, String)>,
    pub reason: String,
}

/// The error is the [reason](VerifyError::reason).
type Checked<T = ()> = Result<T, String>;

/// Returns the reason, given as to `format!`, unless the condition holds.
macro_rules! require {
    ($condition:expr, $($reason:tt)*) => {
        if !$condition {
            return Err(format!($($reason)*));
        }
    };
}
use require;

/// Checks `kernel`, in one pass over its statements. It never panics, whatever the kernel holds.
pub fn verify(kernel: &Kernel) -> Result<(), VerifyError> {
    check_declarations(kernel).map_err(|reason| VerifyError {
        kernel: kernel.name.clone(),
        statement: None,
        reason,
    })?;
    Verifier { kernel, scopes: Scopes::new(kernel.registers.len()), statements: 0 }.block(&kernel.body, false).map(drop)
}

fn check_declarations(kernel: &Kernel) -> Checked {
    let Kernel { name, threads, buffers, .. } = kernel;
    let is_identifier =
        name.starts_with(|c: char| !c.is_ascii_digit()) && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    require!(is_identifier, "its name is not a C identifier");
    require!((1..=MOST_THREADS).contains(threads), "a block has {threads} threads, not 1 to {MOST_THREADS}");
    require!(kernel.resident_blocks != Some(0), "it asks for no resident blocks");
    if let Some(Segments { count, blocks }) = kernel.segments {
        require!(count > 0 && blocks > 0, "it has {count} segments of {blocks} blocks");
        require!(kernel.scalars == 0, "it has both segments and scalars");
        let first = &buffers[..kernel.buffers_in_segment()];
        let are_alike = buffers.len() == first.len() * count as usize
            && buffers.iter().eq(first.iter().cycle().take(buffers.len()));
        require!(are_alike, "its {count} segments do not have the same buffers");
    }
    if let Some(index) = buffers.iter().position(|buffer| buffer.access == Access::EarlyRead) {
        require!(kernel.starts_early, "g{index} is read early, but the kernel does not start early");
        require!(kernel.segments.is_none(), "g{index} is read early, but the kernel has segments");
    }
    kernel.specialisation.iter().try_for_each(|declared| specialisation::check_declarations(kernel, declared))
}

struct Verifier<'a> {
    kernel: &'a Kernel,
    scopes: Scopes,
    /// How many statements have been visited.
    statements: usize,
}

impl Verifier<'_> {
    /// Returns the variables that came into scope in `block`, and so leave it now.
    fn block(&mut self, block: &[Statement], is_loop_body: bool) -> Result<Vec<Reg>, VerifyError> {
        let scope = self.scopes.open();
        for statement in block {
            self.statement(statement, is_loop_body).map_err(|reason| VerifyError {
                kernel: self.kernel.name.clone(),
                statement: Some((self.statements, self.kernel.first_line(statement).to_string())),
                reason,
            })?;
            self.statements += 1;
            match statement {
                Statement::If { then, otherwise, .. } => {
                    let assigned = [self.block(then, false)?, self.block(otherwise, false)?];
                    self.scopes.join(assigned);
                }
                Statement::Loop(body) => _ = self.block(body, true)?,
                _ => {}
            }
        }
        Ok(self.scopes.close(scope))
    }

    /// Checks `statement` itself, without the blocks inside it.
    fn statement(&mut self, statement: &Statement, is_in_loop_body: bool) -> Checked {
        match *statement {
            Statement::Let(result, expr) => {
                self.expr(expr, self.ty(result)?)?;
                self.scopes.define(result)
            }
            Statement::Assign(variable, value) => self.assign(variable, self.read(value)?),
            Statement::Load(ref results, address) => {
                let ty = self.vector(address, results.len())?;
                results.iter().try_for_each(|&result| self.define(result, ty))
            }
            Statement::Store(address, ref values) => {
                self.read_as(values, self.vector(address, values.len())?)?;
                require!(self.is_writable(address.array), "it stores to a read-only buffer");
                Ok(())
            }
            Statement::Atomic(op, address, value) => {
                use crate::Binary::{Add, And, Max, MaxUnsigned, Min, MinUnsigned, Or, Xor};
                self.has_block_barriers()?;
                let is_unordered = matches!(op, Add | And | Or | Xor | Min | Max | MinUnsigned | MaxUnsigned);
                let is_integer = matches!(self.storage(address)?, Storage::I32 | Storage::I64);
                require!(is_unordered && is_integer, "{address} has no atomic {op:?}");
                require!(self.is_writable(address.array), "it stores to a read-only buffer");
                self.read_as(&[value], self.vector(address, 1)?)
            }
            Statement::Prefetch(address) => {
                self.storage(address)?;
                require!(matches!(address.array, Array::Global(_)), "{address} is not in global memory");
                Ok(())
            }
            Statement::Ballot { result, condition } => {
                self.threads_in_groups_of(WARP)?;
                self.read_as(&[condition], Type::Pred)?;
                self.define(result, Type::I32)
            }
            Statement::Shuffle { result, value, mask } => {
                let lanes = if self.kernel.threads as usize == WARP / 2 { WARP / 2 } else { WARP };
                self.threads_in_groups_of(lanes)?;
                require!((mask as usize) < lanes, "the mask reaches outside {lanes} lanes");
                self.define(result, self.read(value)?)
            }
            Statement::ShuffleFrom { result, value, lane } => {
                self.threads_in_groups_of(WARP)?;
                self.read_as(&[lane], Type::I32)?;
                let ty = self.read(value)?;
                require!(ty.bits() == 32, "{value} is {ty:?}, which does not have 32 bits");
                self.define(result, ty)
            }
            Statement::Mma(ref mma) => {
                self.threads_in_groups_of(WARP)?;
                require!(mma.input.bytes() > 1, "only a tile matmul takes {:?}", mma.input);
                self.read_as(&mma.lhs, Type::I32)?;
                self.read_as(&mma.rhs, Type::I32)?;
                self.read_as(&mma.addend, Type::F32)?;
                mma.result.iter().try_for_each(|&result| self.define(result, Type::F32))
            }
            Statement::Barrier | Statement::WarpBarrier => self.has_block_barriers(),
            Statement::If { condition, .. } => self.read_as(&[condition], Type::Pred),
            Statement::Loop(ref body) => {
                require!(body.iter().any(|inner| matches!(inner, Statement::BreakIf(_))), "the loop has no break");
                Ok(())
            }
            Statement::BreakIf(condition) => {
                require!(is_in_loop_body, "the break is not directly in a loop");
                self.read_as(&[condition], Type::Pred)
            }
            Statement::Tile(ref statement) => self.tile_statement(statement),
            Statement::Warp(statement) => self.warp_statement(statement),
        }
    }

    fn ty(&self, reg: Reg) -> Checked<Type> {
        self.kernel.registers.get(reg).copied().ok_or_else(|| format!("{reg} does not exist"))
    }

    fn has_type(&self, reg: Reg, wanted: Type) -> Checked {
        let ty = self.ty(reg)?;
        require!(ty == wanted, "{reg} is {ty:?}, not {wanted:?}");
        Ok(())
    }

    fn read(&self, reg: Reg) -> Checked<Type> {
        let ty = self.ty(reg)?;
        self.scopes.read(reg).map(|()| ty)
    }

    fn read_as(&self, regs: &[Reg], ty: Type) -> Checked {
        regs.iter().try_for_each(|&reg| self.has_type(reg, ty).and_then(|()| self.scopes.read(reg)))
    }

    fn define(&mut self, value: Reg, ty: Type) -> Checked {
        self.has_type(value, ty)?;
        self.scopes.define(value)
    }

    fn assign(&mut self, variable: Reg, ty: Type) -> Checked {
        self.has_type(variable, ty)?;
        self.scopes.assign(variable)
    }

    /// Checks the array and the index of `address`.
    fn storage(&self, address: Address) -> Checked<Storage> {
        let exists = match address.array {
            Array::Global(index) => (index as usize) < self.kernel.buffers_in_segment(),
            Array::Shared(index) => (index as usize) < self.kernel.shared.len(),
        };
        require!(exists, "the array of {address} does not exist");
        let ty = self.read(address.index)?;
        require!(ty.is_integer(), "the index {} is {ty:?}, not an integer", address.index);
        Ok(self.kernel.storage(address.array))
    }

    /// Checks an access to `count` neighbouring elements, and returns the type of their registers.
    fn vector(&self, address: Address, count: usize) -> Checked<Type> {
        let storage = self.storage(address)?;
        require!(count.is_power_of_two(), "it moves {count} elements, which is not a power of two");
        require!(count * storage.bytes() <= VECTOR_BYTES, "it moves {count} {storage:?}, over {VECTOR_BYTES} bytes");
        Ok(storage.register())
    }

    fn shared_word(&self, address: Address) -> Checked {
        let place = (address.array, self.storage(address)?);
        require!(matches!(place, (Array::Shared(_), Storage::I32)), "{address} is not an I32 in shared memory");
        Ok(())
    }

    /// `array` must exist.
    fn is_writable(&self, array: Array) -> bool {
        match array {
            Array::Global(index) => self.kernel.buffers[index as usize].access == Access::ReadWrite,
            Array::Shared(_) => true,
        }
    }

    fn threads_in_groups_of(&self, group: usize) -> Checked {
        let threads = self.kernel.threads as usize;
        require!(threads.is_multiple_of(group), "it needs a multiple of {group} threads, and a block has {threads}");
        Ok(())
    }
}

impl fmt::Display for VerifyError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "kernel {}", self.kernel)?;
        if let Some((number, text)) = &self.statement {
            write!(f, ", statement {number} (`{text}`)")?;
        }
        write!(f, ": {}", self.reason)
    }
}

impl std::error::Error for VerifyError {}

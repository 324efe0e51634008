//! An entry's body: its registers, control flow and shuffles.

use std::collections::HashMap;
use std::fmt::{self, Write};

use ferrox_kernel_ir::{Array, Expr, Kernel, Reg, Statement, Type};
use rustc_hash::FxHashMap;

use crate::halves::Halves;
use crate::isa::Isa;
use crate::operand::{Class, Operand};
use crate::pairs::{self, Pair};
use crate::uses::Uses;

pub(crate) struct Writer<'a> {
    pub kernel: &'a Kernel,
    pub uses: Uses,
    pub isa: Isa,
    /// Where each array starts.
    pub bases: HashMap<Array, Operand>,
    /// The addresses of elements, for as long as the instructions that computed them are sure to have run.
    pub addresses: HashMap<(Array, Reg), Operand>,
    /// The results of `RoundToBf16` and `EncodeF16`, each with its operand.
    pub unrounded: HashMap<Reg, Operand>,
    /// For each value that was taken out of a word, that word and the byte of it at which the value starts.
    pub parts: HashMap<Reg, (Operand, usize)>,
    /// The words of each packed load, by its first result. A [pipelined](crate::pipelining) load is written twice.
    pub words: HashMap<Reg, Vec<Operand>>,
    /// The predicate of the loads that are being written, if they have one.
    pub guard: Option<Operand>,
    pub halves: Halves,
    /// The L2 cache's policy for [streamed](Kernel::streamed) buffers, where they have one.
    pub evict_first: Option<Operand>,
    /// The 16-bit floats that share their instructions with a neighbour.
    pub pairs: FxHashMap<Reg, Pair>,
    operands: Vec<Option<Operand>>,
    register_counts: [u32; 4],
    labels: u32,
    text: String,
}

#[derive(Clone, Copy)]
pub(crate) struct Label(u32);

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "$L{}", self.0)
    }
}

impl<'a> Writer<'a> {
    pub fn new(kernel: &'a Kernel, isa: Isa) -> Self {
        let uses = Uses::of(kernel);
        let halves = Halves::of(kernel, &uses);
        Self {
            kernel,
            pairs: if isa.is_ampere() { pairs::choose(kernel, &uses, &halves) } else { FxHashMap::default() },
            uses,
            isa,
            halves,
            words: HashMap::new(),
            guard: None,
            evict_first: None,
            parts: HashMap::new(),
            bases: HashMap::new(),
            addresses: HashMap::new(),
            unrounded: HashMap::new(),
            operands: vec![None; kernel.registers.len()],
            register_counts: [0; 4],
            labels: 0,
            text: String::with_capacity(32 * kernel.registers.len()),
        }
    }

    /// The entry's declarations, and its instructions.
    pub fn finish(mut self) -> (String, String) {
        self.locate_arrays();
        self.prefetching_blocks();
        self.create_cache_policy();
        self.initialise_barriers();
        if self.starts_early() {
            self.overlapping_body();
        } else {
            self.statements(&self.kernel.body, None);
        }
        self.meet_cluster();
        put!(self, "ret");
        let body = std::mem::take(&mut self.text);
        for (class, count) in Class::ALL.into_iter().zip(self.register_counts).filter(|&(_, count)| count > 0) {
            put!(self, ".reg .{} {}<{count}>", class.name(), class.prefix());
        }
        for (index, array) in self.kernel.shared.iter().enumerate().filter(|_| self.kernel.resident_blocks.is_none()) {
            put!(
                self,
                ".shared .align 16 .b8 $shared{index}[{}]",
                array.length.max(1) as usize * array.storage.bytes()
            );
        }
        (self.text, body)
    }

    pub fn instruction(&mut self, instruction: fmt::Arguments<'_>) {
        writeln!(self.text, "  {instruction};").expect("a string takes any text");
    }

    pub fn ty(&self, reg: Reg) -> Type {
        self.kernel.registers[reg]
    }

    pub fn temporary(&mut self, class: Class) -> Operand {
        self.register_counts[class as usize] += 1;
        Operand::Register(class, self.register_counts[class as usize] - 1)
    }

    pub fn operand(&mut self, reg: Reg) -> Operand {
        let slot = reg.as_u32() as usize;
        let operand = self.operands[slot].unwrap_or_else(|| self.temporary(Class::of(self.ty(reg))));
        *self.operands[slot].insert(operand)
    }

    /// If `statements` are a loop's body, `exit` is the label after that loop.
    pub fn statements<'s>(&mut self, statements: impl IntoIterator<Item = &'s Statement>, exit: Option<Label>) {
        let statements: Vec<_> = statements.into_iter().collect();
        for run in statements.chunk_by(|first, second| pairs::is_movable(first) && pairs::is_movable(second)) {
            if run.len() > 1 && !self.pairs.is_empty() {
                self.run_with_pairs(run);
            } else {
                run.iter().for_each(|statement| self.statement(statement, exit));
            }
        }
        self.addresses.clear();
    }

    pub fn statement(&mut self, statement: &Statement, exit: Option<Label>) {
        match *statement {
            Statement::Let(result, _) if self.lone_bf16(result) => {}
            Statement::Let(reg, Expr::Constant(bits)) if self.ty(reg) != Type::Pred && !self.uses.is_assigned(reg) => {
                self.operands[reg.as_u32() as usize] = Some(Operand::Immediate(self.ty(reg), bits));
            }
            Statement::Let(result, expr) => self.expr(result, expr),
            Statement::Assign(variable, value) => self.expr(variable, Expr::Copy(value)),
            Statement::Load(ref results, address) => {
                self.load_packed(results, address, false).into_iter().for_each(|packed| self.unpack(packed))
            }
            Statement::Mma(ref mma) => self.mma(mma),
            Statement::ShuffleFrom { result, value, lane } => {
                let [d, a, lane] = [result, value, lane].map(|reg| self.operand(reg).bits());
                put!(self, "shfl.sync.idx.b32 {d}, {a}, {lane}, 31, -1");
            }
            Statement::Store(address, ref values) => self.store(address, values),
            Statement::Atomic(op, address, value) => self.atomic(op, address, value),
            Statement::Prefetch(address) => self.prefetch(address),
            Statement::Ballot { result, condition } => {
                let [d, a] = [result, condition].map(|reg| self.operand(reg));
                put!(self, "vote.sync.ballot.b32 {d}, {a}, -1");
            }
            Statement::Shuffle { result, value, mask } => self.shuffle(result, value, mask),
            Statement::Tile(ref statement) => self.tile_statement(statement),
            Statement::Warp(statement) => self.warp_statement(statement),
            Statement::Barrier => put!(self, "bar.sync 0"),
            Statement::WarpBarrier => put!(self, "bar.warp.sync 0xffffffff"),
            Statement::If { condition, ref then, ref otherwise } => self.branch(condition, then, otherwise),
            Statement::Loop(ref body) => self.repeat(body),
            Statement::BreakIf(condition) => {
                let condition = self.operand(condition);
                put!(self, "@{condition} bra {}", exit.expect("a break is directly in a loop"));
            }
        }
    }

    fn branch(&mut self, condition: Reg, then: &[Statement], otherwise: &[Statement]) {
        let condition = self.operand(condition);
        // Without a branch, the assembler can start each of a pipelined loop's loads as soon as its registers are free.
        if otherwise.is_empty()
            && !then.is_empty()
            && then.iter().all(|statement| matches!(statement, Statement::Load(..)))
        {
            self.guard = Some(condition);
            self.statements(then, None);
            self.guard = None;
            return;
        }
        let skip = self.label();
        put!(self, "@!{condition} bra {skip}");
        self.statements(then, None);
        if otherwise.is_empty() {
            return self.place(skip);
        }
        let end = self.label();
        put!(self, "bra {end}");
        self.place(skip);
        self.statements(otherwise, None);
        self.place(end);
    }

    fn repeat(&mut self, body: &[Statement]) {
        let (head, exit) = (self.label(), self.label());
        self.place(head);
        // Unrolling is the generator's decision, and would only make the assembler slower.
        put!(self, ".pragma \"nounroll\"");
        self.statements(body, Some(exit));
        put!(self, "bra {head}");
        self.place(exit);
    }

    fn shuffle(&mut self, result: Reg, value: Reg, mask: u32) {
        let (class, d, a) = (Class::of(self.ty(value)), self.operand(result), self.operand(value));
        let exchange = |w: &mut Self, d: Operand, a: Operand| put!(w, "shfl.sync.bfly.b32 {d}, {a}, {mask}, 31, -1");
        match (class, a) {
            (_, Operand::Immediate(..)) => self.expr(result, Expr::Copy(value)),
            (Class::Pred, _) => {
                let word = self.temporary(Class::B32);
                put!(self, "selp.b32 {word}, 1, 0, {a}");
                exchange(self, word, word);
                put!(self, "setp.ne.b32 {d}, {word}, 0");
            }
            (Class::B64, _) => {
                let (low, high) = (self.temporary(Class::B32), self.temporary(Class::B32));
                put!(self, "mov.b64 {{{low}, {high}}}, {a}");
                exchange(self, low, low);
                exchange(self, high, high);
                put!(self, "mov.b64 {d}, {{{low}, {high}}}");
            }
            _ => exchange(self, d, a),
        }
    }

    pub fn label(&mut self) -> Label {
        self.labels += 1;
        Label(self.labels - 1)
    }

    pub fn place(&mut self, label: Label) {
        writeln!(self.text, "{label}:").expect("a string takes any text");
    }
}

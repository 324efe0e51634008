//! What must be known about a register's definition and uses before any of them is written.

use ferrox_kernel_ir::{Binary, Expr, Kernel, MmaInput, Reg, Statement, Storage, TileStatement, Unary};

pub(crate) struct Uses {
    assigned: Vec<bool>,
    bits_matter: Vec<bool>,
    origins: Vec<Option<Origin>>,
    in_order: Vec<Reg>,
    pub bytes: ByteUses,
    /// Whether the kernel makes a TF32 operand for the tensor cores.
    pub rounds_to_tf32: bool,
}

/// What a kernel does with types of 8 bits.
#[derive(Clone, Copy, Default)]
pub(crate) struct ByteUses {
    pub converts_fp8: bool,
    pub multiplies_fp8: bool,
    /// Whether a matmul has a signed and an unsigned operand.
    pub mixes_signs: bool,
}

#[derive(Clone, Copy)]
enum Origin {
    Computed(Expr),
    /// With its position among the elements of the load.
    Loaded(Storage, usize),
}

impl Uses {
    pub fn of(kernel: &Kernel) -> Self {
        let none = vec![false; kernel.registers.len()];
        let (origins, in_order, bytes) = (vec![None; none.len()], Vec::new(), ByteUses::default());
        let mut uses =
            Self { assigned: none.clone(), bits_matter: none, origins, in_order, bytes, rounds_to_tf32: false };
        uses.scan(kernel, &kernel.body);
        for slot in uses.in_order.iter().map(|reg| reg.as_u32() as usize) {
            let reads_variable = matches!(uses.origins[slot], Some(Origin::Computed(expr))
                if expr.operands().iter().any(|&operand| uses.is_assigned(operand)));
            if uses.assigned[slot] || reads_variable {
                uses.origins[slot] = None;
            }
        }
        uses
    }

    /// The registers that are computed or loaded, each after its operands.
    pub fn in_order(&self) -> &[Reg] {
        &self.in_order
    }

    /// The expression that gives `reg`, if evaluating it at any use of `reg` would give the same value.
    pub fn definition(&self, reg: Reg) -> Option<Expr> {
        if let Some(Origin::Computed(expr)) = self.origins[reg.as_u32() as usize] { Some(expr) } else { None }
    }

    pub fn constant(&self, reg: Reg) -> Option<u64> {
        if let Expr::Constant(bits) = self.definition(reg)? { Some(bits) } else { None }
    }

    /// How `reg` lay in memory, and its position among the elements of its load.
    pub fn load_of(&self, reg: Reg) -> Option<(Storage, usize)> {
        if let Origin::Loaded(storage, at) = self.origins[reg.as_u32() as usize]? { Some((storage, at)) } else { None }
    }

    pub fn is_assigned(&self, reg: Reg) -> bool {
        self.assigned[reg.as_u32() as usize]
    }

    /// Whether a use could tell one NaN from another, as arithmetic cannot.
    pub fn bits_matter(&self, reg: Reg) -> bool {
        self.bits_matter[reg.as_u32() as usize]
    }

    fn scan(&mut self, kernel: &Kernel, statements: &[Statement]) {
        for statement in statements {
            match statement {
                Statement::Let(result, expr) => {
                    self.define(*result, Origin::Computed(*expr));
                    self.bytes.converts_fp8 |=
                        matches!(expr, Expr::Unary(Unary::EncodeE4m3 | Unary::EncodeE5m2 | Unary::E4m3ToF16, _));
                    self.rounds_to_tf32 |= matches!(expr, Expr::Fragment(MmaInput::Tf32, ..));
                    if passes_bits_on(expr) {
                        self.observe(&expr.operands());
                    }
                }
                Statement::Load(results, address) => {
                    for (position, &result) in results.iter().enumerate() {
                        self.define(result, Origin::Loaded(kernel.storage(address.array), position));
                    }
                }
                Statement::Assign(variable, value) => {
                    self.assigned[variable.as_u32() as usize] = true;
                    self.observe(&[*value]);
                }
                Statement::Store(_, values) => self.observe(values),
                Statement::Atomic(..) | Statement::Prefetch(_) | Statement::Ballot { .. } => {}
                Statement::Shuffle { value, .. } | Statement::ShuffleFrom { value, .. } => self.observe(&[*value]),
                Statement::If { then, otherwise, .. } => {
                    [then, otherwise].into_iter().for_each(|arm| self.scan(kernel, arm))
                }
                Statement::Tile(TileStatement::Multiply(matmul)) => {
                    self.bytes.mixes_signs |=
                        [MmaInput::S8, MmaInput::U8].iter().all(|sign| matmul.formats.contains(sign));
                    self.bytes.multiplies_fp8 |= matches!(matmul.formats[0], MmaInput::E4m3 | MmaInput::E5m2);
                    matmul.accumulator.iter().for_each(|reg| self.assigned[reg.as_u32() as usize] = true);
                }
                Statement::Tile(_) | Statement::Warp(_) => {}
                Statement::Loop(body) => self.scan(kernel, body),
                Statement::Mma(_) | Statement::Barrier | Statement::WarpBarrier | Statement::BreakIf(_) => {}
            }
        }
    }

    fn define(&mut self, reg: Reg, origin: Origin) {
        self.origins[reg.as_u32() as usize] = Some(origin);
        self.in_order.push(reg);
    }

    fn observe(&mut self, regs: &[Reg]) {
        regs.iter().for_each(|reg| self.bits_matter[reg.as_u32() as usize] = true);
    }
}

fn passes_bits_on(expr: &Expr) -> bool {
    matches!(
        expr,
        Expr::Copy(_)
            | Expr::Bitcast(_)
            | Expr::Select(..)
            | Expr::Unary(Unary::Neg | Unary::Abs, _)
            | Expr::Binary(Binary::CopySign, ..)
    )
}

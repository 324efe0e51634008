//! What must be known about a register's uses before its definition is written.

use ferrox_kernel_ir::{Binary, Expr, Kernel, MmaInput, Reg, Statement, TileStatement, Unary};

pub(crate) struct Uses {
    assigned: Vec<bool>,
    bits_matter: Vec<bool>,
    pub multiplies_fp8: bool,
    /// Whether a matmul has a signed and an unsigned operand.
    pub mixes_signs: bool,
}

impl Uses {
    pub fn of(kernel: &Kernel) -> Self {
        let none = vec![false; kernel.registers.len()];
        let mut uses = Self { assigned: none.clone(), bits_matter: none, multiplies_fp8: false, mixes_signs: false };
        uses.scan(&kernel.body);
        uses
    }

    pub fn is_assigned(&self, reg: Reg) -> bool {
        self.assigned[reg.as_u32() as usize]
    }

    /// Whether a use could tell one NaN from another, as arithmetic cannot.
    pub fn bits_matter(&self, reg: Reg) -> bool {
        self.bits_matter[reg.as_u32() as usize]
    }

    fn scan(&mut self, statements: &[Statement]) {
        for statement in statements {
            match statement {
                Statement::Let(_, expr) if passes_bits_on(expr) => self.observe(&expr.operands()),
                Statement::Assign(variable, value) => {
                    self.assigned[variable.as_u32() as usize] = true;
                    self.observe(&[*value]);
                }
                Statement::Store(_, values) => self.observe(values),
                Statement::Tally(_) | Statement::Prefetch(_) | Statement::Ballot { .. } => {}
                Statement::Shuffle { value, .. } | Statement::ShuffleFrom { value, .. } => self.observe(&[*value]),
                Statement::If { then, otherwise, .. } => [then, otherwise].into_iter().for_each(|arm| self.scan(arm)),
                Statement::Tile(TileStatement::Multiply(matmul)) => {
                    self.mixes_signs |= [MmaInput::S8, MmaInput::U8].iter().all(|sign| matmul.formats.contains(sign));
                    self.multiplies_fp8 |= matches!(matmul.formats[0], MmaInput::E4m3 | MmaInput::E5m2);
                    matmul.accumulator.iter().for_each(|reg| self.assigned[reg.as_u32() as usize] = true);
                }
                Statement::Tile(_) | Statement::Warp(_) => {}
                Statement::Loop(body) => self.scan(body),
                Statement::Let(..)
                | Statement::Load(..)
                | Statement::Mma(_)
                | Statement::Barrier
                | Statement::BreakIf(_) => {}
            }
        }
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

//! Which of the compiler's special forms some compiled programs hold.

use std::collections::BTreeSet;

use ferrox_ir::Callee;
use ferrox_kernel_ir::{Access, Kernel, Statement, TileStatement};
use ferrox_program::{Program, ThunkKind};

#[derive(Default)]
pub struct Coverage(BTreeSet<String>);

impl Coverage {
    pub fn add(&mut self, program: &Program) {
        let mut convolutions = 0;
        program.root.for_all(&mut |thunk| {
            if let ThunkKind::Call { callee: Callee::Convolution(correlation), .. } = &thunk.kind {
                self.0.insert(format!("library convolution for the {:?}", correlation.computed));
                convolutions += 1;
            }
        });
        if convolutions == 0 {
            self.0.insert("no library convolution".into());
        }
        for kernel in program.kernels.iter().map(|kernel| &kernel.ir) {
            self.add_statements(kernel, &kernel.body);
            if kernel.buffers.iter().any(|buffer| buffer.access == Access::EarlyRead) {
                self.0.insert("early load".into());
            }
        }
    }

    fn add_statements(&mut self, kernel: &Kernel, statements: &[Statement]) {
        for statement in statements {
            match statement {
                Statement::Mma(mma) => _ = self.0.insert(format!("mma in {:?}", mma.input)),
                Statement::Tile(TileStatement::Multiply(matmul)) => {
                    self.0.insert(format!("{} in {:?}", kernel.name, matmul.formats[0]));
                }
                Statement::If { then, otherwise, .. } => {
                    [then, otherwise].into_iter().for_each(|block| self.add_statements(kernel, block))
                }
                Statement::Loop(body) => self.add_statements(kernel, body),
                _ => {}
            }
        }
    }

    /// Fails unless the programs hold each of `forms`.
    #[track_caller]
    pub fn assert_reaches(&self, forms: impl IntoIterator<Item = impl Into<String>>) {
        let missing: Vec<String> = forms.into_iter().map(Into::into).filter(|form| !self.0.contains(form)).collect();
        assert!(missing.is_empty(), "the seeds no longer reach {missing:?}, but only {:?}", self.0);
    }
}

//! Writes each stage of a compilation to the folder that `FERROX_DUMP` names, for debugging.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{fs, io, process};

use ferrox_compiler::Stage;
use ferrox_ir::Module;
use ferrox_program::Program;

use crate::{Error, Result, settings};

/// One program's folder. Each stage is written as it ends, so a failed compilation leaves what led to it.
pub(crate) struct Dump {
    folder: PathBuf,
    passes: usize,
}

impl Dump {
    /// The folder is named by process and count, never by the program's own text.
    pub fn from_environment() -> Result<Option<Self>> {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        let Some(root) = settings::dump_folder() else { return Ok(None) };
        let folder = root.join(format!("{}-{:04}", process::id(), COUNT.fetch_add(1, Ordering::Relaxed)));
        fs::create_dir_all(&folder).map_err(|error| failure(&folder, &error))?;
        Ok(Some(Self { folder, passes: 0 }))
    }

    pub fn input(&self, source: &[u8]) -> Result<()> {
        self.write(if str::from_utf8(source).is_ok() { "input.mlir" } else { "input.mlirbc" }, source)
    }

    pub fn module(&self, module: &Module) -> Result<()> {
        self.write("ir.txt", module.to_string())
    }

    /// The graph after a pass, under a numbered list of the pass's rewrites.
    pub fn stage(&mut self, stage: &Stage) -> Result<()> {
        self.passes += 1;
        let numbered = stage.rewrites.iter().zip(stage.earlier_rewrites + 1..);
        let rewrites: String = numbered.map(|(rewrite, number)| format!("// rewrite {number}: {rewrite}\n")).collect();
        self.write(&format!("pass-{:02}-{}.txt", self.passes, stage.pass), format!("{rewrites}{}\n", stage.graph))
    }

    pub fn program(&self, program: &Program) -> Result<()> {
        self.write("thunks.txt", program.to_string())?;
        for (index, kernel) in program.kernels.iter().enumerate() {
            // A file's name has a limit, and a kernel's has none.
            let stem = format!("{index:03}-{:.100}", kernel.ir.name);
            self.write(&format!("{stem}.kernel.txt"), kernel.ir.to_string())?;
            if let Some(ptx) = &kernel.ptx {
                self.write(&format!("{stem}.ptx"), ptx)?;
            }
        }
        Ok(())
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> Result<()> {
        let path = self.folder.join(name);
        fs::write(&path, contents).map_err(|error| failure(&path, &error))
    }
}

fn failure(path: &Path, error: &io::Error) -> Error {
    Error::invalid(format!("cannot write {}, for FERROX_DUMP or --xla_dump_to: {error}", path.display()))
}

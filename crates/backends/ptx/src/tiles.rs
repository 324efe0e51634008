//! The statements on tiles. A matmul is Hopper's asynchronous `wgmma`, or elsewhere each warp's `mma.sync`.

use ferrox_kernel_ir::{Lhs, PANEL_WORDS, Reg, STEP_WORDS, SharedTile, TileMatmul, TileStatement, Type};
use itertools::Itertools;

use crate::mma::name;
use crate::operand::{Class, Operand, suffix};
use crate::writer::Writer;

const ROW_BYTES: usize = 4 * PANEL_WORDS;
/// A descriptor's high word: the 128-byte swizzle, and the distance between groups of eight rows in 16-byte units.
const DESCRIPTOR_HIGH: usize = 1 << 30 | (8 * ROW_BYTES / 16);

impl Writer<'_> {
    pub fn tile_statement(&mut self, statement: &TileStatement) {
        match *statement {
            TileStatement::Copy { to, from, words, valid } => {
                let (to, from, valid) = (self.place_of(to), self.place_of(from), self.operand(valid));
                let (ignored, caching) = (self.temporary(Class::Pred), if words == 4 { "cg" } else { "ca" });
                put!(self, "not.pred {ignored}, {valid}");
                put!(self, "cp.async.{caching}.shared.global {to}, {from}, {}, {ignored}", 4 * words);
            }
            TileStatement::GroupCopies => put!(self, "cp.async.commit_group"),
            TileStatement::AwaitCopies(unfinished) => {
                put!(self, "cp.async.wait_group {unfinished}");
                self.fence_tiles();
            }
            TileStatement::Multiply(ref matmul) if self.isa.has_wgmma() => self.warpgroup_matmul(matmul),
            TileStatement::Multiply(ref matmul) => self.warp_matmuls(matmul),
            TileStatement::AwaitMatmuls(unfinished) if self.isa.has_wgmma() => {
                put!(self, "wgmma.wait_group.sync.aligned {unfinished}");
            }
            TileStatement::AwaitMatmuls(_) => {}
        }
    }

    fn warpgroup_matmul(&mut self, matmul: &TileMatmul) {
        let &TileMatmul { formats: [format, other], rhs, .. } = matmul;
        let (accumulator, rhs_start) = (self.list(&matmul.accumulator), self.descriptor_start(rhs));
        let (lhs_start, lhs_transposition) = match matmul.lhs {
            Lhs::Shared(tile) => (self.descriptor_start(tile), format!(", {}", u8::from(tile.rows_are_k))),
            Lhs::Registers(_) => (rhs_start, String::new()),
        };
        let (columns, k) = (matmul.columns(), STEP_WORDS * format.per_fragment());
        let types = format!("{}.{}.{}", suffix(format.accumulator(), true), name(format), name(other));
        // Floats also take a sign for each operand, and those of 16 bits say whether each tile is transposed.
        let modifiers = match (format.accumulator(), format.bytes()) {
            (Type::I32, _) => String::new(),
            (_, 2) => format!(", 1, 1{lhs_transposition}, {}", u8::from(rhs.rows_are_k)),
            _ => ", 1, 1".into(),
        };
        let fragments = match &matmul.lhs {
            Lhs::Registers(words) => words.iter().map(|&word| self.in_register(word)).collect(),
            Lhs::Shared(_) => Vec::new(),
        };
        put!(self, "wgmma.fence.sync.aligned");
        for step in 0..matmul.steps {
            let a = match &matmul.lhs {
                Lhs::Registers(_) => format!("{{{}}}", fragments[4 * step..][..4].iter().format(", ")),
                Lhs::Shared(tile) => self.descriptor(lhs_start, tile, corner(tile, step, 0)).to_string(),
            };
            let b = self.descriptor(rhs_start, &rhs, corner(&rhs, step, 0));
            let keeps = u8::from(matmul.accumulates || step > 0);
            put!(
                self,
                "wgmma.mma_async.sync.aligned.m64n{columns}k{k}.{types} {accumulator}, {a}, {b}, {keeps}{modifiers}"
            );
        }
        put!(self, "wgmma.commit_group.sync.aligned");
    }

    /// Where a tile starts, in the 16-byte units of a descriptor.
    fn descriptor_start(&mut self, tile: SharedTile) -> Operand {
        let start = self.tile_address(tile);
        put!(self, "bfe.u32 {start}, {start}, 4, 14");
        start
    }

    /// Describes the part of a tile from `row`, which is a multiple of 8, and from `word`.
    fn descriptor(&mut self, start: Operand, tile: &SharedTile, [row, word]: [usize; 2]) -> Operand {
        let (low, descriptor) = (self.temporary(Class::B32), self.temporary(Class::B64));
        let panel_distance = tile.height * ROW_BYTES / 16;
        put!(self, "add.u32 {low}, {start}, {}", (panel_distance << 16) + tile.position(row, word) / 4);
        put!(self, "mov.b64 {descriptor}, {{{low}, {DESCRIPTOR_HIGH}}}");
        descriptor
    }

    fn warp_matmuls(&mut self, matmul: &TileMatmul) {
        let &TileMatmul { formats: [format, other], rhs, .. } = matmul;
        let (sum, k) = (suffix(format.accumulator(), true), STEP_WORDS * format.per_fragment());
        let types = format!("{sum}.{}.{}.{sum}", name(format), name(other));
        let zeros = format!("{{{}}}", [Operand::Immediate(format.accumulator(), 0); 4].iter().format(", "));
        // A load takes four 8 × 16-byte matrices. Bits 3 and 4 of a lane say which of them it gives a row of.
        let rhs_lanes = if rhs.rows_are_k { self.lane_address(rhs, 3, 4) } else { self.lane_address(rhs, 4, 3) };
        let lhs_lanes = match matmul.lhs {
            Lhs::Shared(tile) if tile.rows_are_k => {
                let (address, warp) = (self.lane_address(tile, 4, 3), self.thread_bits(5, 2));
                put!(self, "mul.lo.u32 {warp}, {warp}, {}", 4 * STEP_WORDS);
                put!(self, "xor.b32 {address}, {address}, {warp}");
                address
            }
            Lhs::Shared(tile) => {
                let (address, warp) = (self.lane_address(tile, 3, 4), self.thread_bits(5, 2));
                put!(self, "mad.lo.u32 {address}, {warp}, {}, {address}", 16 * ROW_BYTES);
                address
            }
            Lhs::Registers(_) => rhs_lanes,
        };
        for step in 0..matmul.steps {
            let a = match &matmul.lhs {
                Lhs::Registers(words) => self.list(&words[4 * step..][..4]),
                Lhs::Shared(tile) => {
                    format!("{{{}}}", self.load_matrices(lhs_lanes, tile, corner(tile, step, 0)).iter().format(", "))
                }
            };
            for (pair, accumulator) in matmul.accumulator.chunks(8).enumerate() {
                let b = self.load_matrices(rhs_lanes, &rhs, corner(&rhs, step, pair));
                for (accumulator, b) in accumulator.chunks(4).zip(b.chunks(2)) {
                    let (d, b) = (self.list(accumulator), b.iter().format(", "));
                    let c = if matmul.accumulates || step > 0 { &d } else { &zeros };
                    put!(self, "mma.sync.aligned.m16n8k{k}.row.col.{types} {d}, {a}, {{{b}}}, {c}");
                }
            }
        }
    }

    /// The lane's address in a tile's first 16 rows and 8 words, whose halves two bits of the lane pick.
    fn lane_address(&mut self, mut tile: SharedTile, row_bit: u32, word_bit: u32) -> Operand {
        tile.start.offset -= tile.skipped_words() as i32;
        let (address, row) = (self.tile_address(tile), self.thread_bits(0, 3));
        let (lower, piece) = (self.thread_bits(row_bit, 1), self.thread_bits(word_bit, 1));
        put!(self, "xor.b32 {piece}, {piece}, {row}");
        for (index, bytes) in [(row, ROW_BYTES), (lower, 8 * ROW_BYTES), (piece, 16)] {
            put!(self, "mad.lo.u32 {address}, {index}, {bytes}, {address}");
        }
        address
    }

    fn load_matrices(&mut self, lanes: Operand, tile: &SharedTile, [row, word]: [usize; 2]) -> [Operand; 4] {
        let modifier = if tile.rows_are_k { ".trans" } else { "" };
        let (address, words) = (self.temporary(Class::B32), [(); 4].map(|()| self.temporary(Class::B32)));
        let (offset, list) = (4 * tile.position(row, word / PANEL_WORDS * PANEL_WORDS), words.iter().format(", "));
        put!(self, "xor.b32 {address}, {lanes}, {}", 4 * (tile.skipped_words() + word % PANEL_WORDS));
        put!(self, "ldmatrix.sync.aligned.m8n8.x4{modifier}.shared.b16 {{{list}}}, [{address}+{offset}]");
        words
    }

    pub fn thread_bits(&mut self, first: u32, count: u32) -> Operand {
        let bits = self.temporary(Class::B32);
        put!(self, "mov.u32 {bits}, %tid.x");
        put!(self, "bfe.u32 {bits}, {bits}, {first}, {count}");
        bits
    }

    fn tile_address(&mut self, tile: SharedTile) -> Operand {
        let (place, address) = (self.place_of(tile.start), self.temporary(Class::B32));
        put!(self, "add.u32 {address}, {}, {}", place.0, place.1);
        address
    }

    /// `wgmma` takes no immediate in its A operand, whose words past the end of a short K are known to be zeros.
    fn in_register(&mut self, word: Reg) -> Operand {
        let operand = self.operand(word);
        let Operand::Immediate(..) = operand else { return operand };
        let register = self.temporary(Class::B32);
        put!(self, "mov.b32 {register}, {operand}");
        register
    }

    pub fn list(&mut self, regs: &[Reg]) -> String {
        format!("{{{}}}", regs.iter().map(|&reg| self.operand(reg)).join(", "))
    }
}

/// The first row and word of the part of a tile that has one `step` along K, and the `group`th 16 lines across it.
fn corner(tile: &SharedTile, step: usize, group: usize) -> [usize; 2] {
    if tile.rows_are_k { [16 * step, group * STEP_WORDS] } else { [16 * group, step * STEP_WORDS] }
}

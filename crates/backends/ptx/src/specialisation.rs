//! Warp specialisation: barrier objects, clusters, and copies by the tensor memory accelerator.

use ferrox_kernel_ir::{Addend, BarrierObject, Specialisation, TensorCopy, Turn, WarpStatement};

use crate::memory::Place;
use crate::operand::{Class, Operand};
use crate::writer::Writer;

impl Writer<'_> {
    /// The first thread initialises the barrier objects, and the whole cluster waits for that.
    pub fn initialise_barriers(&mut self) {
        let Some(specialisation) = &self.kernel.specialisation else { return };
        let (thread, is_other, done) = (self.thread_bits(0, 10), self.temporary(Class::Pred), self.label());
        put!(self, "setp.ne.u32 {is_other}, {thread}, 0");
        put!(self, "@{is_other} bra {done}");
        for map in 0..specialisation.tensor_maps.len() as u32 {
            let descriptor = self.descriptor_address(map);
            put!(self, "prefetch.tensormap [{descriptor}]");
        }
        let start = self.barriers_start();
        for (index, arrivals) in specialisation.barriers.iter().enumerate() {
            put!(self, "mbarrier.init.shared.b64 [{start}+{}], {arrivals}", index * Specialisation::BARRIER_BYTES);
        }
        if self.isa.is_hopper() {
            put!(self, "fence.mbarrier_init.release.cluster");
        }
        self.place(done);
        put!(self, "bar.sync 0");
        self.meet_cluster();
    }

    /// A barrier for all the threads of a cluster, if there is one.
    pub fn meet_cluster(&mut self) {
        if self.kernel.cluster() > 1 {
            put!(self, "barrier.cluster.arrive.relaxed");
            put!(self, "barrier.cluster.wait");
        }
    }

    pub fn warp_statement(&mut self, statement: WarpStatement) {
        match statement {
            WarpStatement::Arrive(barrier) => {
                put!(self, "bar.warp.sync -1");
                let (barrier, elected) = (self.barrier_place(barrier), self.elect());
                let state = self.temporary(Class::B64);
                put!(self, "@{elected} mbarrier.arrive.shared.b64 {state}, {barrier}");
            }
            WarpStatement::ArriveInCluster(barrier) => {
                // Each of the first lanes signals one block.
                let (Place(own, offset), lane) = (self.barrier_place(barrier), self.thread_bits(0, 5));
                let (signals, remote) = (self.temporary(Class::Pred), self.temporary(Class::B32));
                put!(self, "setp.lt.u32 {signals}, {lane}, {}", self.kernel.cluster());
                put!(self, "mapa.shared::cluster.u32 {remote}, {own}, {lane}");
                put!(self, "@{signals} mbarrier.arrive.shared::cluster.b64 _, {}", Place(remote, offset));
            }
            WarpStatement::ArriveExpecting(barrier, bytes) => {
                let (barrier, elected) = (self.barrier_place(barrier), self.elect());
                put!(self, "@{elected} mbarrier.arrive.expect_tx.shared.b64 _, {barrier}, {bytes}");
            }
            WarpStatement::ArriveAfterCopies(barrier) => {
                let barrier = self.barrier_place(barrier);
                put!(self, "cp.async.mbarrier.arrive.noinc.shared.b64 {barrier}");
            }
            WarpStatement::Wait(barrier, parity) => {
                let (barrier, parity) = (self.barrier_place(barrier), self.operand(parity));
                let (has_ended, again) = (self.temporary(Class::Pred), self.label());
                // `try_wait` suspends the warp for a while, so that it takes no issue slots from the others.
                let test = if self.isa.is_hopper() { "try_wait" } else { "test_wait" };
                self.place(again);
                put!(self, "mbarrier.{test}.parity.shared.b64 {has_ended}, {barrier}, {parity}");
                // Before Hopper, ptxas makes a call of every later shuffle unless it is told that the warp stays together.
                put!(self, "@!{has_ended} bra{} {again}", if self.isa.is_hopper() { "" } else { ".uni" });
            }
            WarpStatement::CopyTensor(copy) => self.copy_tensor(copy),
            WarpStatement::FenceTiles => self.fence_tiles(),
            WarpStatement::Add(addend) => self.add_in_turn(addend),
            WarpStatement::ChangeTurn { ended, awaited } => self.change_turn(ended, awaited),
        }
    }

    /// `wgmma` reads shared memory by another path than loads and stores take.
    pub fn fence_tiles(&mut self) {
        if self.isa.has_wgmma() {
            put!(self, "fence.proxy.async.shared::cta");
        }
    }

    fn copy_tensor(&mut self, TensorCopy { map, origin, row, column, to, barrier, multicasts }: TensorCopy) {
        let (to, barrier, descriptor) = (self.place_of(to), self.barrier_place(barrier), self.descriptor_address(map));
        let (coordinates, elected) = (self.list(&[column, row, origin]), self.elect());
        let (multicast, blocks) = match multicasts {
            true => (".multicast::cluster", format!(", {}", (1 << self.kernel.cluster()) - 1)),
            false => Default::default(),
        };
        put!(
            self,
            "@{elected} cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes{multicast} {to}, \
             [{descriptor}, {coordinates}], {barrier}{blocks}"
        );
    }

    fn add_in_turn(&mut self, Addend { from, to, length, is_first }: Addend) {
        let (from, to, is_first, bytes) = (self.place_of(from), self.place_of(to), self.operand(is_first), 4 * length);
        put!(self, "bar.warp.sync -1");
        let (elected, [stores, adds]) = (self.elect(), [(); 2].map(|()| self.temporary(Class::Pred)));
        put!(self, "and.pred {stores}, {elected}, {is_first}");
        put!(self, "xor.pred {adds}, {elected}, {stores}");
        put!(self, "@{stores} cp.async.bulk.global.shared::cta.bulk_group {to}, {from}, {bytes}");
        put!(self, "@{adds} cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 {to}, {from}, {bytes}");
        put!(self, "cp.async.bulk.commit_group");
    }

    /// One fence serves both to release the turn that has ended and, if the first look finds that it has come, to
    /// acquire the next. Waiting for the additions is not enough: without the fence, sums were seen to lose addends.
    fn change_turn(&mut self, ended: Turn, awaited: Turn) {
        let [(own, ended), (other, awaited)] =
            [ended, awaited].map(|Turn { flag, number }| (self.place_of(flag), self.operand(number)));
        let (seen, [ends, waits]) = (self.temporary(Class::B32), [(); 2].map(|()| self.temporary(Class::Pred)));
        let (elected, again, done) = (self.elect(), self.label(), self.label());
        put!(self, "setp.ne.and.b32 {ends}, {ended}, 0, {elected}");
        put!(self, "setp.ne.b32 {waits}, {awaited}, 0");
        put!(self, "mov.b32 {seen}, 0");
        put!(self, "@{waits} ld.relaxed.gpu.global.b32 {seen}, {other}");
        put!(self, "cp.async.bulk.wait_group 0");
        put!(self, "fence.acq_rel.gpu");
        put!(self, "@{ends} st.relaxed.gpu.global.b32 {own}, {ended}");
        self.place(again);
        put!(self, "setp.ne.b32 {waits}, {seen}, {awaited}");
        put!(self, "@!{waits} bra {done}");
        put!(self, "ld.acquire.gpu.global.b32 {seen}, {other}");
        put!(self, "bra {again}");
        self.place(done);
        put!(self, "bar.warp.sync -1");
    }

    /// A predicate that holds in one thread of the warp, and always in the same one.
    fn elect(&mut self) -> Operand {
        let elected = self.temporary(Class::Pred);
        if self.isa.is_hopper() {
            put!(self, "elect.sync _|{elected}, -1");
        } else {
            let lane = self.thread_bits(0, 5);
            put!(self, "setp.eq.u32 {elected}, {lane}, 0");
        }
        elected
    }

    fn descriptor_address(&mut self, map: u32) -> Operand {
        let address = self.temporary(Class::B64);
        put!(self, "mov.u64 {address}, $map{map}");
        put!(self, "cvta.param.u64 {address}, {address}");
        address
    }

    fn barriers_start(&mut self) -> Operand {
        let start = self.temporary(Class::B32);
        put!(self, "mov.u32 {start}, $dynamic+{}", self.kernel.dynamic_array_bytes());
        start
    }

    fn barrier_place(&mut self, BarrierObject { index, offset }: BarrierObject) -> Place {
        let (address, index) = (self.barriers_start(), self.operand(index));
        put!(self, "mad.lo.u32 {address}, {index}, {}, {address}", Specialisation::BARRIER_BYTES);
        Place(address, (offset as usize * Specialisation::BARRIER_BYTES) as i32)
    }
}

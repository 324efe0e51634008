//! Holds the fuser's working state. A cluster is a group of nodes that will become one kernel, and for each stored
//! value this records which cluster writes it and which read it.

use cranelift_entity::{EntitySet, PrimaryMap, SecondaryMap, entity_impl};
use ferrox_device_model::Target;
use ferrox_fusion::{Estimate, Group, Plan, Seeds, is_fusible, plan, strip_reshapes};
use ferrox_ir::{Graph, NodeId, Op, Value};
use itertools::Itertools;
use rayon::prelude::*;
use rustc_hash::FxHashSet;
use smallvec::SmallVec;

use crate::CompileError;

/// Instructions past which a kernel takes in nothing more, because assembly time grows faster than length.
pub const MOST_CODE: f64 = 3000.0;

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ClusterId(u32);
entity_impl!(ClusterId, "cluster");

/// A kernel, or one node that cannot be fused. A cluster that changes is replaced by one with a new id.
#[derive(Default)]
pub struct Cluster {
    /// In the graph's order. Empty once the cluster has been replaced.
    pub roots: Vec<NodeId>,
    pub inputs: Vec<Value>,
    pub kernel: Option<Estimate>,
    /// The large matmul that the kernel is built around, if there is one.
    pub matmul: Option<Value>,
    /// Greater than the rank of every cluster that this one must follow.
    pub rank: usize,
    /// Clusters that must run earlier although this one reads nothing of theirs, and the reverse.
    pub after: Vec<ClusterId>,
    pub before: Vec<ClusterId>,
}

pub struct Clusters<'a> {
    pub graph: &'a Graph,
    pub target: &'a Target,
    /// Whether the graph is inside a loop.
    pub repeats: bool,
    pub all: PrimaryMap<ClusterId, Cluster>,
    pub owners: SecondaryMap<NodeId, Option<ClusterId>>,
    pub readers: SecondaryMap<Value, SmallVec<[ClusterId; 4]>>,
    pub pinned: EntitySet<Value>,
    /// The pairs that have had their offer.
    pub tried: FxHashSet<(ClusterId, ClusterId)>,
    trivial: EntitySet<NodeId>,
}

impl Cluster {
    pub fn planned(roots: Vec<NodeId>, plan: Plan) -> Self {
        Self {
            roots,
            kernel: Some(plan.estimate),
            matmul: plan.pipelined_matmul(),
            inputs: plan.inputs,
            ..Self::default()
        }
    }

    pub fn seconds(&self) -> f64 {
        self.kernel.map_or(0.0, |kernel| kernel.seconds)
    }

    /// Whether the kernel is short enough to replace `parts`.
    pub fn fits(&self, parts: &[&Cluster], most_code: f64) -> bool {
        let code = |cluster: &Cluster| cluster.kernel.map_or(0.0, |kernel| kernel.code);
        code(self) <= parts.iter().map(|part| code(part) + 10.0).fold(most_code, f64::max)
    }
}

impl<'a> Clusters<'a> {
    pub fn new(
        graph: &'a Graph,
        target: &'a Target,
        repeats: bool,
        Seeds { mut roots, pinned, trivial }: Seeds,
    ) -> Result<Self, CompileError> {
        let (all, owners, readers, tried) = Default::default();
        let mut clusters = Self { graph, target, repeats, all, owners, readers, pinned, tried, trivial };
        loop {
            let ids = graph.nodes().map(|(id, _)| id).filter(|&id| roots.contains(id)).collect_vec();
            let seeds: Vec<_> = ids.par_iter().with_min_len(16).map(|&id| clusters.seed(id, &roots)).collect();
            let mut all_have_plans = true;
            // A seed with no plan, such as an update that reads its own target through a view, stores all its ops.
            for (&id, interior) in ids.iter().zip(&seeds).filter_map(|(id, seed)| Some((id, seed.as_ref().err()?))) {
                let storable = interior
                    .iter()
                    .filter(|&&node| node != id && !matches!(graph.node(node).op, Op::Reshape(_) | Op::Constant(_)));
                if storable.filter(|&&node| clusters.trivial.remove(node) | roots.insert(node)).count() == 0
                    && all_have_plans
                {
                    return Err(too_large(graph, id));
                }
                all_have_plans = false;
            }
            if all_have_plans {
                seeds
                    .into_iter()
                    .flatten()
                    .enumerate()
                    .for_each(|(rank, seed)| _ = clusters.add(Cluster { rank, ..seed }));
                clusters.chain_effects();
                return Ok(clusters);
            }
        }
    }

    /// The cluster of one root, or the nodes that no kernel can hold together.
    fn seed(&self, id: NodeId, roots: &EntitySet<NodeId>) -> Result<Cluster, Vec<NodeId>> {
        let (graph, node) = (self.graph, self.graph.node(id));
        if !is_fusible(&node.op) || matches!(node.op, Op::Constant(_)) {
            let inputs = node.operands.iter().map(|&operand| strip_reshapes(graph, operand)).unique().collect();
            return Ok(Cluster { roots: vec![id], inputs, ..Cluster::default() });
        }
        let is_input = |value| {
            Some(graph.producer_id(value))
                .is_some_and(|other| other != id && roots.contains(other) && !self.trivial.contains(other))
        };
        let group = Group { graph, outputs: &node.results().collect_vec(), is_input: &is_input };
        plan(group, self.target).map(|plan| Cluster::planned(vec![id], plan)).ok_or_else(|| group.contents().0)
    }

    pub fn kernels(&self) -> impl Iterator<Item = ClusterId> {
        self.all.iter().filter(|(_, cluster)| cluster.kernel.is_some()).map(|(id, _)| id)
    }

    pub fn owner(&self, value: Value) -> ClusterId {
        self.owners[self.graph.producer_id(value)].expect("an input is stored")
    }

    pub fn results(&self, roots: &[NodeId]) -> impl Iterator<Item = Value> {
        roots.iter().flat_map(|&root| self.graph.node(root).results())
    }

    /// What one kernel for all of `parts` would store, in the graph's order.
    pub fn outputs(&self, parts: &[ClusterId]) -> Vec<Value> {
        let is_wanted = |&value: &Value| {
            self.pinned.contains(value) || self.readers[value].iter().any(|reader| !parts.contains(reader))
        };
        parts.iter().flat_map(|&part| self.results(&self.all[part].roots)).filter(is_wanted).sorted_unstable().collect()
    }

    /// Whether a kernel that stands for `parts` reads `value` from memory.
    pub fn is_input(&self, value: Value, parts: &[ClusterId]) -> bool {
        let node = self.graph.producer_id(value);
        self.owners[node].is_some_and(|owner| !parts.contains(&owner)) && !self.trivial.contains(node)
    }

    /// One kernel for `outputs` of `parts`, which computes `recomputed` for itself.
    pub fn plan(&self, parts: &[ClusterId], outputs: &[Value], recomputed: Option<Value>) -> Option<Cluster> {
        let is_input = |value| Some(value) != recomputed && self.is_input(value, parts);
        let plan = plan(Group { graph: self.graph, outputs, is_input: &is_input }, self.target)?;
        Some(Cluster::planned(outputs.iter().map(|&output| self.graph.producer_id(output)).dedup().collect(), plan))
    }

    pub fn add(&mut self, cluster: Cluster) -> ClusterId {
        let id = self.all.next_key();
        cluster.roots.iter().for_each(|&root| self.owners[root] = Some(id));
        cluster.inputs.iter().for_each(|&input| self.readers[input].push(id));
        self.all.push(cluster)
    }

    pub fn remove(&mut self, id: ClusterId) -> Cluster {
        let cluster = std::mem::take(&mut self.all[id]);
        cluster.roots.iter().for_each(|&root| self.owners[root] = None);
        cluster.inputs.iter().for_each(|&input| self.readers[input].retain(|reader| *reader != id));
        cluster
    }
}

fn too_large(graph: &Graph, id: NodeId) -> CompileError {
    const LARGEST_DEVICE_BYTES: usize = 1 << 40;
    let subject = graph.describe(id).to_string();
    match graph.node(id).results().map(|result| graph.ty(result).bytes()).max() {
        Some(bytes @ LARGEST_DEVICE_BYTES..) => CompileError::TooLarge { bytes, subject },
        _ => CompileError::Unsupported(format!("{subject} is too large for one kernel")),
    }
}

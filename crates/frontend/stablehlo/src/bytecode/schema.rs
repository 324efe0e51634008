//! The attributes of each version of each VHLO operation. Bytecode stores them without names, in alphabetical order.

pub struct OperationKind<'a> {
    pub dialect: &'a str,
    /// The name in StableHLO, if the operation is known to mean the same.
    pub name: &'a str,
    pub attributes: &'static [&'static str],
}

impl<'a> OperationKind<'a> {
    pub fn new(dialect: &'a str, name: &'a str) -> Self {
        let known = attributes(name).or(name.ends_with("_v1").then_some(&[]));
        match (dialect, known, name.rsplit_once("_v")) {
            ("vhlo", Some(attributes), Some((name, _))) => Self { dialect: "stablehlo", name, attributes },
            ("sdy", ..) => Self { dialect, name, attributes: shardy_attributes(name) },
            _ => Self { dialect, name, attributes: &[] },
        }
    }
}

fn shardy_attributes(name: &str) -> &'static [&'static str] {
    match name {
        "manual_computation" => &["in_shardings", "manual_axes", "out_shardings"],
        "mesh" => &["mesh", "sym_name"],
        "reshard" | "sharding_constraint" => &["sharding"],
        _ => &[],
    }
}

#[rustfmt::skip]
fn attributes(name: &str) -> Option<&'static [&'static str]> {
    Some(match name {
        "all_gather_v1" | "all_gather_v2" => {
            &["all_gather_dim", "channel_id", "replica_groups", "use_global_device_ids"]
        }
        "all_reduce_v1" | "all_reduce_v2" => &["channel_id", "replica_groups", "use_global_device_ids"],
        "all_to_all_v1" | "all_to_all_v2" => {
            &["channel_id", "concat_dimension", "replica_groups", "split_count", "split_dimension"]
        }
        "batch_norm_grad_v1" | "batch_norm_inference_v1" | "batch_norm_training_v1" => &["epsilon", "feature_index"],
        "broadcast_in_dim_v1" => &["broadcast_dimensions"],
        "broadcast_v1" => &["broadcast_sizes"],
        "call_v1" => &["callee"],
        "cholesky_v1" => &["lower"],
        "collective_broadcast_v1" => &["channel_id", "replica_groups"],
        "collective_broadcast_v2" => &["channel_id", "has_dynamic_root", "replica_groups"],
        "collective_permute_v1" => &["channel_id", "source_target_pairs"],
        "compare_v1" => &["compare_type", "comparison_direction"],
        "composite_v1" | "composite_v2" => &["composite_attributes", "decomposition", "name", "version"],
        "concatenate_v1" | "get_dimension_size_v1" => &["dimension"],
        "constant_v1" => &["value"],
        "convolution_v1" => &[
            "batch_group_count", "feature_group_count", "input_batch_dimension", "input_feature_dimension",
            "input_spatial_dimensions", "kernel_input_feature_dimension", "kernel_output_feature_dimension",
            "kernel_spatial_dimensions", "lhs_dilation", "output_batch_dimension", "output_feature_dimension",
            "output_spatial_dimensions", "padding", "precision_config", "rhs_dilation", "window_reversal",
            "window_strides",
        ],
        "custom_call_v1" => &[
            "api_version", "backend_config", "call_target_name", "called_computations", "has_side_effect",
            "operand_layouts", "output_operand_aliases", "result_layouts",
        ],
        "custom_call_v2" => &[
            "api_version", "backend_config", "call_target_name", "called_computations", "has_side_effect",
            "operand_layouts", "output_operand_aliases", "result_layouts", "result_specs",
        ],
        "dot_general_v1" => &[
            "lhs_batching_dimensions", "lhs_contracting_dimensions", "precision_config", "rhs_batching_dimensions",
            "rhs_contracting_dimensions",
        ],
        "dot_general_v2" => &[
            "accumulation_type", "allow_imprecise_accumulation", "lhs_batching_dimensions", "lhs_component_count",
            "lhs_contracting_dimensions", "lhs_precision_type", "num_primitive_operations", "precision_config",
            "rhs_batching_dimensions", "rhs_component_count", "rhs_contracting_dimensions", "rhs_precision_type",
        ],
        "dot_v1" => &["precision_config"],
        "dynamic_slice_v1" => &["slice_sizes"],
        "fft_v1" => &["fft_length", "fft_type"],
        "func_v1" => &["arg_attrs", "function_type", "res_attrs", "sym_name", "sym_visibility"],
        "gather_v1" => &[
            "collapsed_slice_dims", "index_vector_dim", "indices_are_sorted", "offset_dims", "slice_sizes",
            "start_index_map",
        ],
        "gather_v2" => &[
            "collapsed_slice_dims", "index_vector_dim", "indices_are_sorted", "offset_dims", "operand_batching_dims",
            "slice_sizes", "start_index_map", "start_indices_batching_dims",
        ],
        "get_tuple_element_v1" => &["index"],
        "iota_v1" => &["iota_dimension"],
        "pad_v1" => &["edge_padding_high", "edge_padding_low", "interior_padding"],
        "recv_v1" | "send_v1" => &["channel_id", "channel_type", "is_host_transfer"],
        "recv_v2" | "send_v2" => &["channel_id", "channel_type", "is_host_transfer", "source_target_pairs"],
        "reduce_v1" | "reverse_v1" => &["dimensions"],
        "reduce_precision_v1" => &["exponent_bits", "mantissa_bits"],
        "reduce_scatter_v1" => &["channel_id", "replica_groups", "scatter_dimension", "use_global_device_ids"],
        "reduce_window_v1" => &["base_dilations", "padding", "window_dilations", "window_dimensions", "window_strides"],
        "rng_bit_generator_v1" => &["rng_algorithm"],
        "scatter_v1" => &[
            "index_vector_dim", "indices_are_sorted", "inserted_window_dims", "scatter_dims_to_operand_dims",
            "unique_indices", "update_window_dims",
        ],
        "scatter_v2" => &[
            "index_vector_dim", "indices_are_sorted", "input_batching_dims", "inserted_window_dims",
            "scatter_dims_to_operand_dims", "scatter_indices_batching_dims", "unique_indices", "update_window_dims",
        ],
        "select_and_scatter_v1" => &["padding", "window_dimensions", "window_strides"],
        "slice_v1" => &["limit_indices", "start_indices", "strides"],
        "sort_v1" => &["dimension", "is_stable"],
        "transpose_v1" => &["permutation"],
        "triangular_solve_v1" => &["left_side", "lower", "transpose_a", "unit_diagonal"],
        // These have attributes, but none that the importer reads.
        "cbrt_v2" | "cosine_v2" | "exponential_minus_one_v2" | "exponential_v2" | "log_plus_one_v2" | "log_v2"
        | "logistic_v2" | "rsqrt_v2" | "sine_v2" | "sqrt_v2" | "tan_v2" | "tanh_v2" => &[],
        _ => return None,
    })
}

//! Writing the presets of compressed-tensors that need no calibration.

use serde_json::{Value, json};

use crate::error::Result;
use crate::format::dtype::{Dtype, Spec};
use crate::quantized::encoder::{Encoder, Layer, Loader, Plain};
use crate::quantized::rounding::{
    E2M1, E4M3, Grid, Integers, Scale, largest_of_groups, nibbles, round,
};
use crate::quantized::strips::{Layout, from_pass};
use crate::tensor::Tensor;
use crate::tensor::real::Real;

/// How many values of a row share a scale.
const INTEGER_GROUP: u64 = 128;
const FP4_GROUP: u64 = 16;
const LOW_FIRST: [u32; 2] = [0, 4];

pub(in crate::quantized) const FP8_DYNAMIC: Encoder = Encoder {
    name: "fp8-dynamic",
    loader: Loader::CompressedTensors,
    multiples: [1, 1],
    encode: fp8_by_row,
    settings: |left, _| {
        let mut activations = arguments("float", 8, "token", None);
        activations["dynamic"] = true.into();
        let weights = arguments("float", 8, "channel", None);
        settings(["FP8_DYNAMIC", "float-quantized"], [&weights, &activations], left)
    },
};

pub(in crate::quantized) const W8A16: Encoder = integers::<8>("w8a16");
pub(in crate::quantized) const W4A16: Encoder = integers::<4>("w4a16");

pub(in crate::quantized) const NVFP4A16: Encoder = Encoder {
    name: "nvfp4a16",
    loader: Loader::CompressedTensors,
    multiples: [1, FP4_GROUP],
    encode: nvfp4,
    settings: |left, _| {
        let mut weights = arguments("float", 4, "tensor_group", Some(FP4_GROUP));
        weights["scale_dtype"] = "torch.float8_e4m3fn".into();
        settings(["NVFP4A16", "nvfp4-pack-quantized"], [&weights, &Value::Null], left)
    },
};

const fn integers<const BITS: u32>(name: &'static str) -> Encoder {
    Encoder {
        name,
        loader: Loader::CompressedTensors,
        multiples: [1, INTEGER_GROUP],
        encode: packed_integers::<BITS>,
        settings: |left, _| {
            let weights = arguments("int", BITS, "group", Some(INTEGER_GROUP));
            settings([&format!("W{BITS}A16"), "pack-quantized"], [&weights, &Value::Null], left)
        },
    }
}

fn arguments(kind: &str, bits: u32, strategy: &str, group: Option<u64>) -> Value {
    json!({
        "dynamic": false,
        "group_size": group,
        "num_bits": bits,
        "strategy": strategy,
        "symmetric": true,
        "type": kind,
    })
}

fn settings(
    [preset, format]: [&str; 2],
    [weights, activations]: [&Value; 2],
    left: &[String],
) -> Value {
    let group = json!({
        "format": format,
        "input_activations": activations,
        "output_activations": null,
        "targets": ["Linear"],
        "weights": weights,
    });
    json!({
        "config_groups": {preset: group},
        "format": format,
        "ignore": left,
        "kv_cache_scheme": null,
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
    })
}

/// A code for each value, and a scale in `dtype` for each group.
fn by_groups<G: Grid>(values: &mut [f32], group: u64, dtype: Dtype) -> Result<[Vec<u8>; 2]> {
    let store = |scales: &[f32]| {
        let mut bytes = vec![0; scales.len() * dtype.width() as usize];
        f32::store(scales, dtype, &mut bytes, None).map(|()| bytes)
    };
    let mut scales = largest_of_groups(values, group as usize);
    for scale in &mut scales {
        *scale /= G::LARGEST;
    }
    let count = scales.len();
    scales = Tensor::literal(dtype, &[count as u64], store(&scales)?).read_f32(0, count)?;
    // The library has its dtype's epsilon in place of a zero.
    let epsilon = match dtype {
        Dtype::BF16 => half::bf16::EPSILON.to_f32(),
        Dtype::F16 => half::f16::EPSILON.to_f32(),
        _ => f32::EPSILON,
    };
    for scale in scales.iter_mut().filter(|it| **it == 0.0) {
        *scale = epsilon;
    }
    let divisors: Vec<_> = scales.iter().copied().map(Scale::dividing).collect();
    Ok([round::<G>(values, group as usize, &divisors), store(&scales)?])
}

fn fp8_by_row(weight: &Plain) -> Layer {
    let [rows, columns] = weight.shape;
    let dtype = weight.tensor.dtype();
    let layout = Layout {
        codes: Spec::new(Dtype::F8E4M3, weight.shape),
        scales: Spec::new(dtype, [rows, 1]),
        unit: columns,
        unit_bytes: [columns, dtype.width()],
        pass: None,
    };
    let [codes, scales] =
        weight.encoded(layout, move |_, values| by_groups::<E4M3>(values, columns, dtype));
    vec![("weight", codes), ("weight_scale", scales)]
}

fn packed_integers<const BITS: u32>(weight: &Plain) -> Layer {
    let [rows, columns] = weight.shape;
    let dtype = weight.tensor.dtype();
    let layout = Layout {
        codes: Spec::new(Dtype::I32, [rows, columns * u64::from(BITS) / 32]),
        scales: Spec::new(dtype, [rows, columns / INTEGER_GROUP]),
        unit: INTEGER_GROUP,
        unit_bytes: [INTEGER_GROUP * u64::from(BITS) / 8, dtype.width()],
        pass: None,
    };
    let [codes, scales] = weight.encoded(layout, move |_, values| {
        let [codes, scales] = by_groups::<Integers<BITS>>(values, INTEGER_GROUP, dtype)?;
        Ok([if BITS == 4 { nibbles(&codes, LOW_FIRST) } else { codes }, scales])
    });
    let shape = Tensor::literal(Dtype::I64, &[2], weight.shape.map(u64::to_le_bytes).concat());
    vec![("weight_packed", codes), ("weight_scale", scales), ("weight_shape", shape)]
}

/// The factor that brings the largest of the groups' scales to the top of E4M3.
fn global_scale(largest: f32) -> f32 {
    // torch divides a number by a tensor in these two steps.
    let scale = largest.recip() * (E4M3::LARGEST * E2M1::LARGEST);
    if scale.is_finite() { scale } else { 1.0 }
}

fn nvfp4(weight: &Plain) -> Layer {
    let [rows, columns] = weight.shape;
    let layout = Layout {
        codes: Spec::new(Dtype::U8, [rows, columns / 2]),
        scales: Spec::new(Dtype::F8E4M3, [rows, columns / FP4_GROUP]),
        unit: FP4_GROUP,
        unit_bytes: [FP4_GROUP / 2, 1],
        pass: Some(weight.largest.as_input()),
    };
    let largest = weight.largest.clone();
    let [codes, scales] = weight.encoded(layout, move |_, values| {
        let global = global_scale(*largest.get()?);
        let groups = largest_of_groups(values, FP4_GROUP as usize);
        let mut stored = vec![0; groups.len()];
        let mut scales = vec![Scale::dividing(1.0); groups.len()];
        for ((stored, scale), largest) in stored.iter_mut().zip(&mut scales).zip(groups) {
            let nearest = E4M3::nearest(global * (largest / E2M1::LARGEST));
            // The library has E4M3's epsilon in place of a zero.
            let (code, value) = if nearest.0 == 0 { E4M3::nearest(0.125) } else { nearest };
            (*stored, *scale) = (code as u8, Scale::dividing(value / global));
        }
        Ok([nibbles(&round::<E2M1>(values, FP4_GROUP as usize, &scales), LOW_FIRST), stored])
    });
    let stored = |&largest: &f32| global_scale(largest).to_le_bytes().into();
    let global = from_pass(Spec::new(Dtype::F32, [1]), &weight.largest, stored);
    vec![("weight_packed", codes), ("weight_scale", scales), ("weight_global_scale", global)]
}

use std::{sync::Arc, thread};

use flashweld_core::{
    backend::{Backend, Kernel, Memory, Queue},
    op::Op,
};
use tempfile::TempDir;

use super::*;
use crate::{Device, DeviceKind, GateUp, Matmul, MatrixShape, Result, Rounding, Tiling, WeightType};

const TILED: MatmulKernel = MatmulKernel::Tiled(Tiling { rows: 64, tokens: 8, sharers: 132 });
const SHAPE: MatrixShape = MatrixShape::new(WeightType::Q4_0, 64, 256);
const MATMUL: Matmul = Matmul::new(SHAPE, 8);
const WINNER: Matmul = Matmul { kernel: TILED, ..MATMUL };
const TUNED: &str = "tiled:64x8/132; tuned: tiled:64x8/132 was the fastest on this device";

/// A device that offers two kernels, and only plans.
struct Planner(DeviceInfo);

/// It describes itself as the kernel that was asked for.
struct Asked(MatmulKernel);

impl Backend for Planner {
    fn info(&self) -> &DeviceInfo {
        &self.0
    }

    fn plan(&self, op: &Op) -> Result<Arc<dyn Kernel>> {
        let Op::Project(projection) = op else { unreachable!("only projections are planned") };
        Ok(Arc::new(Asked(projection.kernel)))
    }

    fn matmul_kernels(&self, _: &Projection) -> Vec<MatmulKernel> {
        vec![MatmulKernel::Streaming, TILED]
    }

    fn allocate(&self, _: usize) -> Result<Arc<dyn Memory>> {
        unreachable!("nothing runs")
    }

    fn upload(&self, bytes: usize, _: &mut dyn FnMut(&mut [u8])) -> Result<Arc<dyn Memory>> {
        self.allocate(bytes)
    }

    unsafe fn adopt_memory(&self, _: u64) -> Result<Arc<dyn Memory>> {
        self.allocate(0)
    }

    fn queue(&self) -> Result<Box<dyn Queue>> {
        unreachable!("nothing runs")
    }

    unsafe fn adopt_queue(&self, _: usize) -> Result<Box<dyn Queue>> {
        self.queue()
    }
}

impl Kernel for Asked {
    fn description(&self) -> String {
        self.0.to_string()
    }

    fn launches(&self) -> usize {
        1
    }

    fn scratch_bytes(&self) -> usize {
        0
    }

    fn rounding(&self) -> Rounding {
        Rounding::None
    }
}

fn device(name: &str) -> Device {
    let info = DeviceInfo { kind: DeviceKind::Cuda, name: name.into(), alignment: 16, max_buffer_bytes: None };
    Device::new(Arc::new(Planner(info)))
}

/// A device, and its store that holds [`WINNER`].
fn tuned() -> (TempDir, Device, TuningStore) {
    let (folder, device) = (tempfile::tempdir().unwrap(), device("GPU ../1 (sm_90)"));
    let store = TuningStore::in_folder(&folder.path().join("tuning"), device.info());
    store.update([WINNER]).unwrap();
    (folder, device, store)
}

fn explain(device: &Device, matmul: Matmul) -> String {
    matmul.plan(device).unwrap().explain()
}

#[test]
fn auto_takes_the_winner_of_its_own_projection() {
    let (folder, device, store) = tuned();
    assert_eq!(store.path(), folder.path().join(format!("tuning/cuda-gpu-1-sm-90-{VERSION}.txt")));
    let tuned = device.tuned_by(&store);
    assert_eq!((explain(&tuned, MATMUL).as_str(), &tuned), (TUNED, &device));
    assert_eq!(explain(&tuned.untuned(), MATMUL), "auto");
    assert_eq!(explain(&tuned, Matmul { kernel: MatmulKernel::Streaming, ..MATMUL }), "streaming");
    for other in [
        Matmul { tokens: 9, ..MATMUL },
        Matmul { residual: true, ..MATMUL },
        Matmul { input: InputForm::Quantized, ..MATMUL },
        Matmul::new(MatrixShape { weight_type: WeightType::Q4_K, ..SHAPE }, 8),
    ] {
        assert_eq!(explain(&tuned, other), "auto", "{other:?}");
    }
}

#[test]
fn the_norms_epsilon_does_not_matter() {
    let (_folder, device, store) = tuned();
    let gate_up = |epsilon| GateUp { input: InputForm::Normed { epsilon }, ..GateUp::new([SHAPE; 2], 8) };
    store.update([GateUp { kernel: TILED, ..gate_up(1e-5) }]).unwrap();
    assert_eq!(gate_up(1e-6).plan(&device.tuned_by(&store)).unwrap().explain(), TUNED);
}

#[test]
fn updates_merge_even_at_the_same_time_and_auto_removes() {
    let (_folder, device, store) = tuned();
    let store = &store;
    thread::scope(|scope| {
        for tokens in 9..25 {
            scope.spawn(move || store.update([Matmul { tokens, ..WINNER }]).unwrap());
        }
    });
    store.update([Matmul { tokens: 9, ..MATMUL }]).unwrap();
    let tuned = device.tuned_by(store);
    for tokens in 8..25 {
        assert_eq!(explain(&tuned, Matmul { tokens, ..MATMUL }), if tokens == 9 { "auto" } else { TUNED });
    }
}

#[test]
fn a_stale_or_damaged_store_is_ignored_and_can_be_replaced() {
    let (_folder, device, store) = tuned();
    let good = fs::read_to_string(store.path()).unwrap();
    let stale = [good.replace(VERSION, "0.0.0"), good.replace("sm_90", "sm_80"), good.replace("/132", "/114")];
    let damaged = [[good.as_bytes(), b"\xFF\n"].concat(), format!("{good}junk\n").into_bytes()];
    let cut = (0..good.len()).map(|len| good.as_bytes()[..len].to_vec());
    for contents in stale.map(String::into_bytes).into_iter().chain(damaged).chain(cut) {
        fs::write(store.path(), &contents).unwrap();
        assert_eq!(explain(&device.tuned_by(&store), MATMUL), "auto", "{contents:?}");
        store.update([WINNER]).unwrap();
        assert_eq!(fs::read_to_string(store.path()).unwrap(), good);
    }
}

#[test]
fn each_device_has_its_own_store() {
    let (folder, other) = (tuned().0, device("Other GPU"));
    let store = TuningStore::in_folder(&folder.path().join("tuning"), other.info());
    assert_eq!(explain(&other.tuned_by(&store), MATMUL), "auto");
}

#[test]
fn kernels_are_listed_for_valid_descriptors() {
    assert_eq!(device("GPU").matmul_kernels(WINNER).unwrap(), [MatmulKernel::Streaming, TILED]);
    let error = device("GPU").matmul_kernels(Matmul { tokens: 0, ..MATMUL }).unwrap_err();
    assert!(error.to_string().contains("tokens, not 0"), "{error}");
}

//! From a program to an image that the driver can load, through the disk cache.

use flashweld_core::{Error, Result};

use super::{
    cache::Cache,
    source::{self, Source},
    toolkit::Toolkit,
};
use crate::{Target, kernels::Program};

pub(super) struct Compiler {
    toolkit: Toolkit,
    /// NVRTC's name for the GPU.
    architecture: String,
    cache: Option<Cache>,
}

pub(super) struct Compiled {
    pub source: Source,
    /// A cubin, or PTX that ends with a zero byte.
    pub image: Vec<u8>,
}

impl Compiler {
    pub fn new(toolkit: Toolkit, capability: u32) -> Self {
        let known = toolkit.nvrtc.architectures();
        let architecture = match known.iter().filter(|&&older| older <= capability).max() {
            Some(90) if capability == 90 => "sm_90a".into(),
            // The driver compiles PTX for a GPU that is newer than NVRTC.
            Some(&older) if older < capability => format!("compute_{older}"),
            _ => format!("sm_{capability}"),
        };
        Self { toolkit, architecture, cache: Cache::for_user() }
    }

    pub fn compile(&self, program: &dyn Program, target: Target) -> Result<Compiled> {
        let mut source = source::generate(program, target)?;
        if let Ok(address) = std::env::var("FW_TRACE") {
            let t = &mut source.text;
            let id = (program.name().as_bytes()[0] as u64) << 24 | (program.name().as_bytes()[1] as u64) << 16 | xxhash_rust::xxh3::xxh3_64(t.as_bytes()) & 0xffff;
            if let Some(at) = t.rfind("__syncthreads();").filter(|_| program.name() != "decode_attention").or(t.match_indices("__syncthreads();").nth(1).map(|m| m.0)) { t.insert_str(at + 16, "tr.d=NOW();"); }
            if let Some(at) = t.find("__syncthreads();") { t.insert_str(at + 16, "if(!tr.c)tr.c=NOW();"); }
            let at = t.find("griddepcontrol.wait").unwrap();
            let at = at + t[at..].find(");").unwrap() + 2;
            t.insert_str(at, "tr.b=NOW();");
            let entry = t.find("extern \"C\" __global__").unwrap();
            let at = entry + t[entry..].find("{\n").unwrap() + 2;
            t.insert_str(at, "TR tr; tr.a=NOW();");
            t.insert_str(entry, &format!("__device__ inline unsigned NOW(){{unsigned v; asm volatile(\"mov.u32 %0, %%globaltimer_lo;\":\"=r\"(v)::\"memory\"); return v;}} struct TR{{unsigned a=0,b=0,c=0,d=0; __device__ ~TR(){{ if(threadIdx.x==0){{ unsigned e=NOW(); unsigned sm; asm(\"mov.u32 %0, %%smid;\":\"=r\"(sm)); uint4* p=(uint4*){address}ull+2*((((a>>13)&255)*8+{id}u%7)*256+blockIdx.x%256); p[0]=make_uint4({id}u,sm,a,b); p[1]=make_uint4(c,d,e,blockIdx.x);}} }} }};\n").replace("%7)", &format!("*0+{})", {{ static N: std::sync::atomic::AtomicU32 = std::sync::atomic::AtomicU32::new(0); N.fetch_add(1, std::sync::atomic::Ordering::Relaxed) % 32 }})).replace("&255)*8", "&511)*32"));
        }
        let mut options = vec![format!("--gpu-architecture={}", self.architecture), "--prec-div=false".into()];
        let key = format!("{:?} {options:?}\n{}", self.toolkit.nvrtc.version(), source.text);
        if let Some(image) = self.cache.as_ref().and_then(|cache| cache.get(&key)) {
            return Ok(Compiled { source, image });
        }
        options.extend(self.toolkit.includes.iter().map(|folder| format!("--include-path={}", folder.display())));
        let image = self
            .toolkit
            .nvrtc
            .compile(&source.text, &options, self.architecture.starts_with("sm_"))
            .map_err(|log| Error::Compile { kernel: program.name().into(), log })?;
        if let Ok(dump) = std::env::var("FW_DUMP") {
            let stem = format!("{dump}/{}-{:08x}", program.name(), xxhash_rust::xxh3::xxh3_64(key.as_bytes()) as u32);
            std::fs::write(format!("{stem}.cu"), format!("// {program:?}\n{}", source.text)).unwrap();
            std::fs::write(format!("{stem}.cubin"), &image).unwrap();
        }
        if let Some(cache) = &self.cache {
            // A cache that cannot be written costs only the time of compiling again.
            cache.put(&key, &image).ok();
        }
        Ok(Compiled { source, image })
    }
}

use std::fs;

use roundpen_core::array::Array;
use safetensors::SafeTensors;

use crate::Predictions;

/// Two batches of one row, whose `map` is 1 x 2 and then 2 x 1.
fn write(name: &str) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join(name);
    let mut file = Predictions::new(&path).unwrap();
    for (logits, shape, map) in [([0.1, -2.0], [1, 1, 2], [1, 2]), ([1e-9, 3.0], [1, 2, 1], [3, 4])]
    {
        let logits = ("logits".into(), Array::from_f32(vec![1, 2], &logits).unwrap());
        file.push(&vec![logits, ("map".into(), Array::from_i64(shape.into(), &map).unwrap())])
            .unwrap();
    }
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
    assert_eq!(file.finish(&["a,b".into(), "c".into()]).unwrap(), 2);
    fs::read(path).unwrap()
}

#[test]
fn csv_leaves_empty_what_a_row_lacks() {
    let expected = "\"logits_a,b\",logits_c,map_0_0,map_0_1,map_1_0,map_1_1\n\
                    0.1,-2.0,1,2,,\n\
                    1e-9,3.0,3,,4,\n";
    assert_eq!(String::from_utf8(write("out.CSV")).unwrap(), expected);
}

#[test]
fn safetensors_pads_with_zeros() {
    let bytes = write("out.safetensors");
    let map = SafeTensors::deserialize(&bytes).unwrap().tensor("map").unwrap();
    let expected = Array::from_i64(vec![2, 2, 2], &[1, 2, 0, 0, 3, 0, 4, 0]).unwrap();
    assert_eq!((map.shape(), map.data()), (expected.shape(), expected.bytes()));
}

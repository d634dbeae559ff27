"""``read_results``, and the exports of ``Nuclei``."""

import pickle
import shutil
import sys

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from support import ROOT, read_result_json, save_image
from synthetic_results import write_result

import nucensus
from nucensus.results import nuclei_plot
from nucensus.results.corrections import Edit, update_edits


@pytest.fixture
def version_1_results(tmp_path):
    return shutil.copytree(ROOT / "test" / "fixtures" / "v1" / "results", tmp_path / "results")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def test_stored_and_fresh_nuclei_agree(predict, model, patch, tmp_path):
    save_image(patch, tmp_path / "in" / "a.png")
    assert predict().status == 0
    stored, fresh = nucensus.read_results(tmp_path / "out")["a"], pickle.loads(pickle.dumps(model.predict(patch)))
    assert isinstance(stored, nucensus.Nuclei) and repr(stored) == repr(fresh) and len(stored) == len(fresh) > 0
    assert np.array_equal(stored.instances, fresh.instances) and np.array_equal(stored.classes, fresh.classes)
    pd.testing.assert_frame_equal(stored.to_geodataframe(), fresh.to_geodataframe())
    assert np.array_equal(stored.to_anndata().X, fresh.to_anndata().X)
    for nuclei in stored, fresh:
        axes = nuclei.plot(bounds=(10, 20, 200, 100))
        assert np.array_equal(axes.images[0].get_array(), patch[20:100, 10:200])
        assert len(axes.collections[0].get_paths()) == len(nuclei.to_dataframe().query("10<=x<=200 and 20<=y<=100"))


def test_results_are_read_lazily_and_failures_are_named(version_1_results):
    (version_1_results / "image" / "nuclei.csv").write_text("id,class\n")
    (version_1_results / "rotated" / "result.json").write_text("{")
    results = nucensus.read_results(version_1_results)
    assert list(results) == ["image", "slide"] and len(results["image"]) == 120 and "rotated" not in results
    with pytest.raises(nucensus.InputError, match="missing columns"):
        results["image"].to_dataframe()
    with pytest.raises(KeyError, match="'rotated' failed"):
        results["rotated"]
    with pytest.raises(KeyError, match="did you mean 'slide'"):
        results["slide.tif"]


def test_table_with_missing_rows_is_rejected(version_1_results):
    path = version_1_results / "slide" / "nuclei.csv"
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:50]))
    with pytest.raises(nucensus.InputError, match=r"49 nuclei and result\.json 110"):
        nucensus.read_results(version_1_results)["slide"].to_dataframe()


def test_exports_apply_corrections_by_default(version_1_results):
    directory = version_1_results / "image"
    original = nucensus.read_results(version_1_results)["image"]
    points = original.to_dataframe()[["x", "y"]].to_numpy().tolist()
    digest = read_result_json(directory)["made_from"]["input"]
    with update_edits(directory) as edits:
        edits.append(Edit(action="delete", points=[points[0]], input_digest=digest))
        edits.append(Edit(action="classify", class_name="<b>", points=[points[1]], input_digest=digest))
        edits.append(Edit(action="add", class_name="<b>", points=[(0.5, 255.5)], input_digest=digest))
    corrected = nucensus.read_results(version_1_results)["image"]
    assert corrected.correction_count == 3 and corrected.counts["<b>"] == 2 and len(corrected) == 120
    assert not corrected.instances[original.instances == 1].any()
    assert (corrected.classes[original.instances == 2] == 7).all()
    frame = corrected.to_geodataframe().set_index("id")
    assert frame.geom_type[[2, 121]].tolist() == ["Polygon", "Point"] and 1 not in frame.index
    assert corrected.to_anndata().obs["correction"].iloc[[0, -1]].tolist() == ["reclassified", "added"]
    assert "&lt;b&gt;" in corrected._repr_html_() and "<b>" not in corrected._repr_html_()
    assert corrected.plot().get_legend().get_texts()[-1].get_text() == "<b> (2)"
    assert nucensus.read_results(version_1_results, corrections=False)["image"].counts == original.counts


def test_anndata_follows_squidpy_conventions(tmp_path):
    import anndata

    write_result(tmp_path / "a", [(10, 20), (30, 40)], [3, 6], np.ones((4, 4), bool))
    nucensus.read_results(tmp_path)["a"].to_anndata().write_h5ad(tmp_path / "a.h5ad")
    data = anndata.read_h5ad(tmp_path / "a.h5ad")
    assert data.obsm["spatial"].tolist() == [[10, 20], [30, 40]] and list(data.obs_names) == ["1", "2"]
    assert list(data.obs["class"].cat.categories) == ["lymphocyte", "connective"] and len(data.uns["class_colors"]) == 2
    assert list(data.obs["fragment_id"].cat.categories) == ["1"]
    assert data.to_df()["solidity"].tolist() == pytest.approx(pd.read_csv(tmp_path / "a" / "nuclei.csv")["solidity"])


def test_result_without_nuclei_is_exported(tmp_path):
    write_result(tmp_path / "a", [], [], np.zeros((4, 4), bool))
    nuclei = nucensus.read_results(tmp_path)["a"]
    assert len(nuclei.to_geodataframe()) == nuclei.to_anndata().n_obs == len(nuclei.outlines) == 0
    assert not nuclei.plot().images and "0 nuclei" in nuclei._repr_html_()


@pytest.mark.parametrize(("module", "method"), [("geopandas", "to_geodataframe"), ("anndata", "to_anndata")])
def test_missing_extra_gets_its_install_command(version_1_results, monkeypatch, module, method):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=f"pip install {module}"):
        getattr(nucensus.read_results(version_1_results)["slide"], method)()


def test_plot_draws_points_on_the_thumbnail_of_a_moved_slide(version_1_results, monkeypatch):
    monkeypatch.setattr(nuclei_plot, "MAX_OUTLINE_COUNT", 100)
    nuclei = nucensus.read_results(version_1_results)["slide"]
    axes = nuclei.plot()
    assert axes.images[0].get_extent() == [0, 384, 384, 0] and len(axes.collections[0].get_offsets()) == 110
    with pytest.raises(nucensus.InputError, match="do not overlap"):
        nuclei.plot(bounds=(400, 0, 500, 100))

from collections import Counter

import pytest
import torch

from progrip_core.languages.autoencoder import ProgramAutoencoder
from progrip_core.languages.decoding import decode_programs
from progrip_core.languages.network import RecognitionNetwork
from progrip_core.languages.registry import get_language
from progrip_core.languages.weights import load_network


@pytest.mark.slow
def test_decode_programs_untrained_network_gives_only_valid_programs(language):
    torch.manual_seed(0)
    network = RecognitionNetwork(language)
    memory = network(torch.rand(6, *language.grid_shape) < 0.5)
    beams = [
        *decode_programs(network.decoder, memory[:2], 3),
        *decode_programs(network.decoder, memory, is_sampled=True),
    ]
    programs = [program for beam in beams for program in beam] + ProgramAutoencoder(network).sample_programs(3)
    assert len(programs) > 12
    assert [language.parse_program(language.format_program(program)) for program in programs] == programs
    assert language.execute_programs(programs).shape == (len(programs), *language.grid_shape)


@pytest.mark.slow
def test_decode_programs_sample_frequencies_match_likelihoods_without_a_cache():
    torch.manual_seed(0)
    network = load_network(get_language("csg2d"), device="cpu")
    shapes = network.language.execute_programs(
        [network.language.parse_program("union(circle(24, 24, 16), square(40, 40, 16))")]
    )
    beams = decode_programs(network.decoder, network(shapes).expand(500, -1, -1), is_sampled=True)
    program, count = Counter(program for (program,) in beams).most_common(1)[0]
    assert len(program) > 1
    assert count / 500 == pytest.approx(network.compute_log_likelihoods(shapes, [program]).exp().item(), abs=0.06)


@pytest.mark.slow
def test_decode_programs_batch_equals_single_rows():
    torch.manual_seed(0)
    network = load_network(get_language("csg2d"), device="cpu")
    programs = [[("circle", 32, 32, 16)], [("circle", 16, 16, 8), ("square", 40, 40, 20), "union"]]
    memory = network(network.language.execute_programs(programs))
    for beam_width in (1, 4):
        expected = [decode_programs(network.decoder, row[None], beam_width)[0] for row in memory]
        assert decode_programs(network.decoder, memory, beam_width) == expected


@pytest.mark.slow
def test_autoencoder_trained_on_two_programs_samples_both():
    torch.manual_seed(0)
    autoencoder = ProgramAutoencoder(RecognitionNetwork(get_language("csg2d")))
    programs = [(("circle", 32, 32, 16),), (("circle", 16, 16, 8), ("square", 40, 40, 20), "union")]
    optimizer = torch.optim.Adam(autoencoder.parameters(), 5e-3)
    for _ in range(30):
        autoencoder.compute_negative_elbo(4 * programs).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    counts = Counter(autoencoder.sample_programs(50))
    assert min(counts[program] for program in programs) >= 10

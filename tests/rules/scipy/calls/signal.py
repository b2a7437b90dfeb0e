import numpy as np
from scipy import fft, fftpack, signal

from . import Call

X = np.random.default_rng(0).permutation(np.linspace(0.12, 0.91, 24))  # well apart, for the ranks
T = np.linspace(0, 2, 5)


def image(x):
    return x.reshape(4, 6)


def call(names, f, module=signal, **options):
    prefix = module.__name__.removeprefix("scipy.")
    return Call(" ".join(f"{prefix}.{name}" for name in names.split()), f, X, **options)


def each(names, f, module=signal, **options):
    """`f(function, x)`, for several functions with the same parameters."""
    return call(
        names, lambda x: [f(getattr(module, n), x) for n in names.split()], module, **options
    )


def short_time(x):
    transform = signal.ShortTimeFFT(np.hanning(8), 4, 10.0)
    return transform.istft(transform.stft(x) ** 2)


def system(x):
    return x[:2], [1, x[2], x[3]]


TRANSFORMS = "fft ifft rfft irfft fft2 ifft2 fftn ifftn dct idct dst idst dctn idctn dstn idstn"
CALLS = [
    each(
        TRANSFORMS
        + " rfft2 irfft2 rfftn irfftn hfft ihfft hfft2 ihfft2 hfftn ihfftn fftshift ifftshift",
        lambda f, x: f(image(x)),
        fft,
    ),
    each(TRANSFORMS, lambda f, x: f(image(x)), fftpack),
    each("fht ifht", lambda f, x: f(x[:8], x[8], x[9], bias=x[10] / 4), fft),
    each(
        "convolve correlate fftconvolve oaconvolve convolve2d correlate2d",
        lambda f, x: f(image(x), image(x)[:2, :3], "same"),
    ),
    call(
        "sepfir2d deconvolve",
        lambda x: [
            signal.sepfir2d(image(x), x[:3], x[3:6]),
            signal.deconvolve(x[:5], x[5:7] + 1)[0],
        ],
    ),
    each("welch periodogram spectrogram", lambda f, x: f(x, x[0], np.hanning(24))),
    each("csd coherence", lambda f, x: f(x, x[::-1] ** 2, nperseg=12)),
    call("stft istft", lambda x: signal.istft(signal.stft(x, nperseg=8)[2] ** 2)),
    call("ShortTimeFFT", short_time),
    each(
        "hilbert hilbert2 czt detrend wiener medfilt medfilt2d", lambda f, x: f(image(x)), step=1e-4
    ),
    call("order_filter", lambda x: signal.order_filter(image(x), np.eye(3), 1)),
    call(
        "lombscargle",
        lambda x: signal.lombscargle(np.cumsum(x), x, x[:3]),
        since=(1, 15),
        step=1e-4,
    ),
    each("freqz freqs", lambda f, x: f(*system(x), x[4:7])),
    each("lfilter filtfilt", lambda f, x: f(x[:2], [2, x[2]], x)),
    call(
        "lfilter_zi lfiltic",
        lambda x: [signal.lfilter_zi(*system(x)), signal.lfiltic(*system(x), x[4:6])],
    ),
    call(
        "butter sosfilt sosfiltfilt",
        lambda x: signal.sosfiltfilt(
            sos := signal.butter(2, x[0], output="sos"), signal.sosfilt(sos, x)
        ),
    ),
    call(
        "cheby1 cheby2 bessel",
        lambda x: [
            signal.cheby1(2, x[0], x[1]),
            signal.cheby2(2, 30 * x[0], x[1]),
            signal.bessel(2, x[1], "high"),
        ],
    ),
    each("iirnotch iirpeak", lambda f, x: f(x[0], 4 + x[1])),
    call(
        "firwin firwin2",
        lambda x: [signal.firwin(7, x[0]), signal.firwin2(7, [0, 0.4, 1], [1, x[1], 0])],
    ),
    call("savgol_filter", lambda x: signal.savgol_filter(x, 7, 2, 1, x[0])),
    each("resample decimate", lambda f, x: f(np.tile(x, 2), 3)),
    call(
        "resample_poly upfirdn",
        lambda x: signal.upfirdn(x[:5], signal.resample_poly(x, 2, 3), 3, 2),
    ),
    call(
        "lti step impulse",
        lambda x: [signal.step(s := signal.lti(*system(x)), T=T), signal.impulse(s, T=T)],
    ),
    call(
        "lsim StateSpace",
        lambda x: signal.lsim(signal.StateSpace(-x[0], x[1], x[2], x[3]), x[4:9], T),
    ),
    call(
        "bode TransferFunction", lambda x: signal.bode(signal.TransferFunction(*system(x)), T + 1)
    ),
    call(
        "dlti dlsim dstep",
        lambda x: [signal.dlsim(s := signal.dlti(*system(x)), x[4:8]), signal.dstep(s, n=3)],
    ),
    call(
        "peak_widths peak_prominences",
        lambda x: [
            signal.peak_widths(x, peaks := signal.find_peaks(x)[0], x[0]),
            signal.peak_prominences(x, peaks)[0],
        ],
        step=1e-4,
    ),
    call("chirp gausspulse", lambda x: signal.chirp(T, x[0], 2, x[1]) * signal.gausspulse(T, x[2])),
]

"""The command-line options for the settings that library messages refer to."""

from nr_positioning.core.messages import Setting, SettingReference

OPTION_BY_SETTING = {
    Setting.SITE: "--site",
    Setting.MAP: "--map",
    Setting.UE_ID: "--ue",
    Setting.GNB: "--gnb",
    Setting.CSI_TOPIC: "--csi-topic",
    Setting.ODOMETRY: "--odometry",
    Setting.REFERENCE: "--reference",
    Setting.RNTIS: "--rnti",
    Setting.COMPARISON_TOPICS: "--compare",
    Setting.USE_TRACKER: "--track",
    Setting.FRAME: "--frame",
    Setting.SKIP_S: "--skip-s",
    Setting.MAX_RANGE_M: "--reach-m",
    Setting.OUTPUT_PATH: "--out",
}


def format_cli_option(reference: SettingReference) -> str:
    """Format `reference` as a command-line option, such as "--reference" or "--reference none"."""
    option = OPTION_BY_SETTING[reference.setting]
    return option if reference.value is None else f"{option} {reference.format_shell_value()}"

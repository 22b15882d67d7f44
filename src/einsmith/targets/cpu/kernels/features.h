/* What a kernel must be ready for. One that Python loads is ready for everything, while an export
 * sets to false whatever its steps never need, and so loses that code.
 */
#define PREFETCHES true
#define INTERLEAVES_PREFETCH true /* A copy may prefetch as it goes. */
#define GATHERS true              /* A vector that is read may be scattered. */
#define SCATTERS true             /* A vector of C may be scattered. */
#define STORES_PARTIAL true       /* A vector of C may have unused lanes. */
#define TESTS_PLAIN true          /* A store must ask whether its vector is plain. */
#define PACKS_FEW_STEPS true      /* A block that is packed may have under four steps. */
#define HAS_RAGGED_AXES true      /* An axis's last block may be shorter than the others. */
#define BLOCKS_BATCH true         /* A block of a GEMM may have several batch entries. */
#define SHORT_SUMS true           /* A GEMM's K may be short enough for microkernels of its own. */
#define SHARES_B true             /* Threads may share their packed blocks of B. */
#define PACKS_DISTINCT true       /* The streaming kernel packs a repeated element once. */
#define PACKS_ONE_PERIOD true     /* It may pack only one period of a run. */
#define SCALES_TERMS true         /* A fused term may have a factor other than 1. */

#define STORES_WHOLE (!SCATTERS && !STORES_PARTIAL)
